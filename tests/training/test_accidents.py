"""The accidents of a workstation cost no training, and the summary is true of the latest attempt."""

import contextlib
import fcntl
import os
import pty
import shutil
import signal
import subprocess
import termios
import time

import psutil
import pytest

from mpstrain.api.report import checkpoint_path
from mpstrain.run import layout, scalars
from tests.programs import MPSTRAIN, is_clean, last_report, mpstrain, started, summary, training
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import wait_until

pytestmark = pytest.mark.slow

TALKATIVE = "tests.tasks.odd_tasks:Talkative"


class LiveRun:
    """A run that saves only when it is stopped."""

    def __init__(self, folder, stack):
        self.path, self._report, self._stack = folder / "run", folder / "report", stack

    def start(self, task="pendulum", keys=None, **options):
        words = training(self.path, {"algo.max_iterations": 10**6, "algo.save_interval": 0} | (keys or {}), task)
        options = {"stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL} | options
        self.process = self._stack.enter_context(started(*words, f"--report-file={self._report}", **options))
        return self

    def iteration(self):
        return last_report(self._report).get("progress", {}).get("iteration", 0)

    def goes_on(self):
        """Two reports are awaited, since the first may be of work from before the accident."""
        for _ in range(2):
            seen = self.iteration()
            wait_until(lambda seen=seen: self.iteration() > seen or self.process.poll() is not None, "progress", 120)
        assert self.process.poll() is None
        return self

    def ends_saved(self, code):
        assert self.process.wait(60) == code
        done = summary(self.path)["completed_iterations"]
        assert (summary(self.path)["status"], done) == ("interrupted", self.iteration())
        assert layout.checkpoints(self.path)[0] == self.path / checkpoint_path(done)
        assert is_clean(self.path)

    def stops_saved(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        self.ends_saved(128 + number)


@pytest.fixture
def live(tmp_path):
    with contextlib.ExitStack() as stack:
        yield LiveRun(tmp_path, stack)


def on_a_terminal(live, **options):
    """Starts the run as a shell would. Returns the terminal's other end, whose closing is a hang-up."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    session = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY)}
    live.start(**streams, **session, env={"TERM": "xterm"}, **options).goes_on()
    os.close(theirs)
    return ours


def test_a_terminal_that_closes_stops_the_run_with_a_checkpoint(live):
    os.close(on_a_terminal(live))
    live.ends_saved(129)


def test_under_nohup_the_run_outlives_its_terminal_and_a_schedulers_warning_stops_it(live, tmp_path):
    os.close(on_a_terminal(live, program=("nohup", *MPSTRAIN), cwd=tmp_path))
    live.goes_on().stops_saved(signal.SIGUSR1)


def test_a_terminal_that_is_frozen_by_ctrl_s_does_not_hold_training_up(live):
    terminal = on_a_terminal(live)
    os.write(terminal, b"\x13")
    live.goes_on().goes_on()
    os.write(terminal, b"\x11\x03")
    live.ends_saved(130)
    os.close(terminal)


def test_a_pipe_that_closes_stops_neither_the_trainer_nor_a_task_that_prints(live):
    live.start(TALKATIVE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert "run directory" in live.process.stdout.readline()
    live.process.stdout.close()
    live.goes_on().stops_saved(signal.SIGINT)


def test_a_stop_that_cannot_save_does_not_claim_to_have(live):
    live.start(preexec_fn=lambda: os.close(2)).goes_on()
    (live.path / "checkpoints").rmdir()
    (live.path / "checkpoints").symlink_to("a disk that is not mounted")
    live.process.terminate()
    assert (live.process.wait(60), summary(live.path)["error"]["reason"]) == (1, "StorageFailed")


def test_a_pause_past_the_stall_timeout_is_no_stall(live):
    live.start(keys={"training.stall_timeout_s": 3}, process_group=0).goes_on()
    processes = [live.process.pid, *(child.pid for child in psutil.Process(live.process.pid).children())]
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(9)
    for pid in processes:
        os.kill(pid, signal.SIGCONT)
    live.goes_on().stops_saved()


def test_a_renamed_directory_is_followed_and_its_old_name_is_left_to_others(live, tmp_path):
    old = live.start().goes_on().path
    live.path = old.rename(tmp_path / "better name")
    old.mkdir()
    live.goes_on().stops_saved()
    assert not list(old.iterdir())
    assert max(scalars.read_points(live.path)) == live.iteration() // 100 * 100


def test_a_directory_that_is_moved_to_another_disk_or_deleted_is_made_again(live):
    live.start().goes_on()
    live.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(live.path)
    live.process.send_signal(signal.SIGCONT)
    live.goes_on().stops_saved()
    assert "was gone" in summary(live.path)["warnings"][0]
    mpstrain("train", "--resume", live.path, f"algo.max_iterations={live.iteration() + 1}")
    assert summary(live.path)["resumed_from_iteration"] == live.iteration()


def test_a_finished_run_that_is_extended_and_killed_no_longer_says_completed(tmp_path):
    run = shutil.copytree(REPOSITORY / "tests/formats/1/run", tmp_path / "run")
    earlier = (run / "run_summary.json").read_bytes()
    with started("train", "--resume", run, "algo.max_iterations=1000000", stderr=subprocess.DEVNULL) as trainer:
        wait_until(lambda: layout.checkpoints(run)[0] > run / checkpoint_path(20), "a new checkpoint")
        trainer.kill()
    assert not (run / "run_summary.json").exists()
    assert (run / "run_summary.earlier.json").read_bytes() == earlier


def test_ctrl_c_during_the_imports_prints_no_traceback(tmp_path):
    for module in ("typer", "pydantic", "torch._C"):
        program = (MPSTRAIN[0], "-X", "importtime", *MPSTRAIN[1:])
        with started(*training(tmp_path), program=program, stderr=subprocess.PIPE) as trainer:
            next(line for line in trainer.stderr if line.split("|")[-1].strip().startswith(module))
            trainer.send_signal(signal.SIGINT)
            assert "Traceback" not in trainer.stderr.read()
            assert trainer.wait() == 130
