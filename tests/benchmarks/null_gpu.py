"""What the G1's GPU recipes cost the host, on the simulated GPU with null kernels, beside the first release.

These are counts and ceilings. Kernels and copies take no time here, so no figure is a GPU's speed.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpstrain.mps.serving import new_pipe_directory
from mpstrain.results import scalars
from tests.mps.machine import Machine, kernel_caches
from tests.programs import last_report, summary
from tests.testbed import drivers
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run, wait_until
from tests.testbed.drivers import counts

RELEASE = "a18e71d"
WORK = {"g1_walk_flat": "fastsac", "g1_motion_tracking": "flashsac"}
_FIRST_UPDATE = 11
_ROUNDS = 3


class Trainer:
    """One version of the source. If `cold`, it has empty kernel caches of its own, and Warp really compiles."""

    def __init__(self, machine, source, folder, *, cold=True):
        self.machine, self.run, self._source = machine, folder / "run", source
        self._env = {"PYTHONPATH": f"{source}:{machine.env['PYTHONPATH']}"}
        if cold:
            self._env |= kernel_caches(folder) | {"SIMULATED_COMPILER": "nvrtc"}

    @contextlib.contextmanager
    def training(self, task, *keys, **options):
        shutil.rmtree(self.run, ignore_errors=True)
        self.run.mkdir(parents=True)
        counts.clear(self.machine.state)
        own = f"training.log_dir={self.run}", "training.cuda_process_sharing=mps", f"--report-file={self.run}/report"
        words = "train", f"--task={task}", f"--algo={WORK[task]}", *own, *keys
        # Python looks in the working directory first, so no other version can stand in for this one.
        trainer = self.machine.started(*words, env=self._env, cwd=self._source, stderr=subprocess.DEVNULL, **options)
        yield trainer
        trainer.kill()
        trainer.wait()

    def iteration(self):
        return last_report(self.run / "report").get("progress", {}).get("iteration", 0)

    def saved_iteration(self):
        return int(last_report(self.run / "report").get("last_checkpoint", "0")[-9:])

    def seconds_to_first_update(self, task):
        started = time.time()
        # So short a run logs every iteration, each with its time.
        with self.training(task, "algo.max_iterations=500") as trainer:
            wait_until(lambda: self.iteration() >= _FIRST_UPDATE or trainer.poll() is not None, "an update", 1800)
            time.sleep(0.2)
        return EventAccumulator(str(self.run)).Reload().Scalars("learner/critic")[0].wall_time - started

    def start_times(self, task):
        """The first start fills the kernel caches."""
        cold, *warm = (self.seconds_to_first_update(task) for _ in range(1 + _ROUNDS))
        return {"cold": cold, "warm": median(warm), "each_warm": warm}

    def steady_state(self, task, *keys):
        """Once the ring is full, and with no checkpoint."""
        keys = "algo.max_iterations=20000", "algo.save_interval=0", *keys
        with self.training(task, *keys):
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


def _iteration_costs(task):
    with _machine() as (machine, folder):
        run("git", "archive", f"--output={folder}/release.tar", RELEASE, "trainer", cwd=REPOSITORY)
        shutil.unpack_archive(folder / "release.tar", folder)
        release = Trainer(machine, folder / "trainer", folder / "release")
        ours = Trainer(machine, REPOSITORY / "trainer", folder / "ours")
        starts = {"release": release.start_times(task), "ours": ours.start_times(task)}
        figures = {"release": release.steady_state(task)}
        # The two sides of the speed target take turns.
        rounds = [
            (release.steady_state(task, "training.replay_pipeline=gpu_resident"), ours.steady_state(task))
            for _ in range(_ROUNDS)
        ]
    for name, side in zip(("release_resident", "ours"), zip(*rounds, strict=True), strict=True):
        figures[name] = {key: median(found[key] for found in side) for key in side[0]}
    return figures | {
        "seconds_to_first_update": starts,
        "speed_over_release_resident": figures["ours"]["steps_per_s"] / figures["release_resident"]["steps_per_s"],
        "warm_start_over_release_cold": starts["ours"]["warm"] / starts["release"]["cold"],
    }


def null_gpu_walking():
    return _iteration_costs("g1_walk_flat")


def null_gpu_tracking():
    return _iteration_costs("g1_motion_tracking")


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
        trainers = {ours: running.enter_context(ours.training("g1_walk_flat", *keys, *words)) for ours in commands}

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
        one, other = (Trainer(machine, REPOSITORY / "trainer", folder / name, cold=False) for name in ("a", "b"))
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
    cost. The other is the whole recipe as it is.
    """
    program = sys.executable, "-m", "tests.runtime.slow_disk", 125e6
    with _machine() as (machine, folder):
        ours = Trainer(machine, REPOSITORY / "trainer", folder, cold=False)
        keys = "algo.max_iterations=1000000", "algo.save_interval_s=20"
        with ours.training("g1_motion_tracking", *keys, program=program) as trainer:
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
        with ours.training("g1_motion_tracking", program=program) as trainer:
            trainer.wait()
        return {
            "seconds_lost_to_a_checkpoint": lost_s,
            "period_s": period_s,
            "share_of_the_period": lost_s / period_s,
            "stop": {"networks_s": networks_s, "replay_s": replay_s},
            "whole_recipe": summary(ours.run)["wall_clock"],
        }
