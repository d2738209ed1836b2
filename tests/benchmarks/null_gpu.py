"""What the G1's default recipe and the published workloads cost the host, on the simulated GPU with null kernels.

These are counts and ceilings. Kernels and copies take no time here, so no figure is a GPU's speed.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpstrain.cli.bench.sharing import WORKLOADS
from mpstrain.config.keys import parse_assignments
from mpstrain.config.request import Request
from mpstrain.mps.supervisor import new_pipe_directory
from mpstrain.run import scalars
from tests.mps.machine import Machine, kernel_caches
from tests.programs import last_report, summary
from tests.testbed import drivers
from tests.testbed.commands import wait_until
from tests.testbed.drivers import counts

WORK = {"default": Request("g1_walk_flat")} | {name: work.request(None, None, {}) for name, work in WORKLOADS.items()}
_FIRST_UPDATE = 11
_ROUNDS = 3


class Trainer:
    """If `cold`, it has empty kernel caches of its own, and Warp really compiles."""

    def __init__(self, machine, folder, *, cold=True):
        self.machine, self.run = machine, folder / "run"
        self._env = kernel_caches(folder) | {"SIMULATED_COMPILER": "nvrtc"} if cold else {}

    @contextlib.contextmanager
    def training(self, work, *keys, flags=(), **options):
        shutil.rmtree(self.run, ignore_errors=True)
        self.run.mkdir(parents=True)
        counts.clear(self.machine.state)
        own = parse_assignments((f"training.log_dir={self.run}", "training.cuda_process_sharing=mps", *keys))
        request = replace(WORK[work], overrides={**WORK[work].overrides, **own})
        words = "train", *flags, f"--report-file={self.run}/report", *request.argv()
        trainer = self.machine.started(*words, env=self._env, stderr=subprocess.DEVNULL, **options)
        yield trainer
        trainer.kill()
        trainer.wait()

    def iteration(self):
        return last_report(self.run / "report").get("progress", {}).get("iteration", 0)

    def saved_iteration(self):
        return int(last_report(self.run / "report").get("last_checkpoint", "0")[-9:])

    def seconds_to_first_update(self, work):
        started = time.time()
        # So short a run logs every iteration, each with its time.
        with self.training(work, "algo.max_iterations=500") as trainer:
            wait_until(lambda: self.iteration() >= _FIRST_UPDATE or trainer.poll() is not None, "an update", 1800)
            time.sleep(0.2)
        return EventAccumulator(str(self.run)).Reload().Scalars("learner/critic")[0].wall_time - started

    def start_times(self, work):
        """The first start fills the kernel caches."""
        cold, *warm = (self.seconds_to_first_update(work) for _ in range(1 + _ROUNDS))
        return {"cold": cold, "warm": median(warm), "each_warm": warm}

    def steady_state(self, work, *keys):
        """Once the ring is full, and with no checkpoint."""
        keys = "algo.max_iterations=20000", "algo.save_interval=0", *keys
        with self.training(work, *keys):
            wait_until(lambda: self.iteration() > 100, "training", 600)
            first, before = self.next_report()
            wait_until(lambda: self.iteration() > max(first + 200, 700), "a full ring", 600)
            last, after = self.next_report()
            time.sleep(0.2)
        used = {name: (after[name] - before[name]) / (last - first) for name in ("launches", "uploaded_bytes")}
        timings = scalars.mean_timings(scalars.read_points(self.run), 150)
        return used | timings | {"device_gib": after["device_bytes"] / 2**30}

    def next_report(self):
        seen = self.iteration()
        iteration = wait_until(lambda: self.iteration() != seen and self.iteration(), "a report", interval=0.001)
        return iteration, counts.read(self.machine.state)


@contextlib.contextmanager
def _machine():
    machine = Machine(drivers.simulated_driver(), new_pipe_directory()).run_torch("null")
    with tempfile.TemporaryDirectory(dir="runs") as folder, machine.cleanups:
        machine.start()
        yield machine, Path(folder).absolute()
    shutil.rmtree(machine.home)


def _iteration_costs(work):
    with _machine() as (machine, folder):
        trainer = Trainer(machine, folder)
        starts = trainer.start_times(work)
        rounds = [trainer.steady_state(work) for _ in range(_ROUNDS)]
    return {key: median(found[key] for found in rounds) for key in rounds[0]} | {"seconds_to_first_update": starts}


def null_gpu_default():
    return _iteration_costs("default")


def null_gpu_walking():
    return _iteration_costs("walking")


def null_gpu_tracking():
    return _iteration_costs("tracking")


def _cpu_seconds(trainer):
    processes = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _cpu_ms_an_iteration(commands, *words, members=1):
    """Runs each of `commands` at once, with `members` training in each, and counts all their processes."""
    keys = "algo.max_iterations=1000000", "algo.save_interval=0", "algo.replay_buffer_n=256", "training.threads=2"
    with contextlib.ExitStack() as running:
        trainers = {ours: running.enter_context(ours.training("walking", *keys, flags=words)) for ours in commands}

        def totals():
            marks = [(ours.next_report()[0], _cpu_seconds(trainer)) for ours, trainer in trainers.items()]
            return [sum(column) for column in zip(*marks, strict=True)]

        wait_until(lambda: all(ours.iteration() > 1000 * members for ours in commands), "full rings", 900)
        first, before = totals()
        time.sleep(20)
        last, after = totals()
        for trainer in trainers.values():
            trainer.terminate()
            trainer.wait()
    return 1000 * (after - before) / (last - first)


def member_cost():
    """The CPU time for one iteration of walking, in a pack and outside of one. The pack's own process counts too.

    Each trainer has two threads and a full ring. Trainers that run at once slow each other whether or not they are
    members, so one and two at a time are both measured.
    """
    with _machine() as (machine, folder):
        one, other = (Trainer(machine, folder / name, cold=False) for name in ("a", "b"))
        rounds = [
            {
                "one_run": _cpu_ms_an_iteration([one]),
                "one_member": _cpu_ms_an_iteration([one], "--sweep=seed=1"),
                "two_runs": _cpu_ms_an_iteration([one, other]),
                "two_members": _cpu_ms_an_iteration([one], "--sweep=seed=1,2", members=2),
            }
            for _ in range(_ROUNDS)
        ]
    ms = {name: median(found[name] for found in rounds) for name in rounds[0]}
    return {
        "rounds": rounds,
        "ms": ms,
        "one_member_over_one_run": ms["one_member"] / ms["one_run"],
        "two_members_over_two_runs": ms["two_members"] / ms["two_runs"],
        "two_members_over_one_run": ms["two_members"] / ms["one_run"],
    }


def slow_disk():
    """Tracking, with its 3.6 GiB ring, on a stand-in for a disk of 125 MB/s.

    One run goes through a checkpoint and a stop. Its period is 20 s in place of 300, which changes no checkpoint's
    cost. The other is the whole workload.
    """
    program = sys.executable, "-m", "tests.training.slow_disk", 125e6
    with _machine() as (machine, folder):
        ours = Trainer(machine, folder, cold=False)
        keys = "algo.max_iterations=1000000", "algo.save_interval_s=20"
        with ours.training("tracking", *keys, program=program) as trainer:
            wait_until(lambda: ours.iteration() > 1000, "a full ring", 900)
            first, begun = ours.next_report()[0], time.monotonic()
            # The start-up may use up the first period, and that checkpoint's ring is nearly empty.
            wait_until(lambda: ours.saved_iteration() > first, "a checkpoint", 900)
            last, ended, periodic = ours.next_report()[0], time.monotonic(), ours.saved_iteration()
            trainer.terminate()
            stopped = time.monotonic()
            wait_until(lambda: ours.saved_iteration() > periodic, "a stop", interval=0.01)
            networks_s = time.monotonic() - stopped
            trainer.wait()
            replay_s = time.monotonic() - stopped
        points = scalars.read_points(ours.run)
        usual_ms = mean(p["time/iteration_ms"] for i, p in points.items() if first < i < periodic)
        lost_s = ended - begun - (last - first) * usual_ms / 1000
        # The saver lengthens its period to a hundred times the pause that it saw.
        paused_s = summary(ours.run)["wall_clock"]["checkpoint_seconds"] - replay_s
        period_s = max(300, 100 * paused_s)
        with ours.training("tracking", "algo.max_iterations=20000", program=program) as trainer:
            trainer.wait()
        return {
            "seconds_lost_to_a_checkpoint": lost_s,
            "period_s": period_s,
            "share_of_the_period": lost_s / period_s,
            "stop": {"networks_s": networks_s, "replay_s": replay_s},
            "whole_recipe": summary(ours.run)["wall_clock"],
        }
