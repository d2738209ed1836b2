"""One stage of the check: its folder, its commands with their deadline, and what it found."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time

from tests.programs import MPSTRAIN, is_clean, summary

UNDER_MPS = (*MPSTRAIN, "mps", "run", "--")
# A stage must end within 10 minutes, even if its last command hangs.
_STAGE_S = 540
_STOP_S = 30
# For `--quick`. Nothing learns at this size.
_TINY = {
    "algo.num_envs": 2,
    "algo.batch_size": 8,
    "algo.replay_buffer_n": 8,
    "algo.learning_starts": 1,
    "algo.updates_per_step": 1,
}


class Stage:
    def __init__(self, folder, *, quick):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder, self.quick = folder, quick
        self.checks, self.measured = {}, {}
        self._commands = []
        # A quick stage runs on a simulated GPU, beside other tests, and its time says nothing.
        self._deadline = math.inf if quick else time.monotonic() + _STAGE_S

    def run(self, *words, stop_when=None, env=None, any_exit=False):
        """Its output, or None if it failed. Once `stop_when()` is true it gets SIGTERM, and must exit by that."""
        command, expected = [str(word) for word in words], 128 + signal.SIGTERM if stop_when else 0
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        if time.monotonic() > self._deadline:
            self._commands.append({"command": command[1:], "exit": None, "stderr": "The stage had no time left."})
            return None
        with subprocess.Popen(command, process_group=0, env=os.environ | (env or {}), **pipes) as process:
            while process.returncode is None:
                try:
                    output, said = process.communicate(timeout=0.05)
                except subprocess.TimeoutExpired:
                    if (late := time.monotonic() > self._deadline) or (stop_when and stop_when()):
                        output, said = _stop(process, None if self.quick else _STOP_S)
                        said, expected = (f"{said}\nThe stage ran out of time.", None) if late else (said, expected)
        self._commands.append({"command": command[1:], "exit": process.returncode, "stderr": said[-4000:]})
        return output if any_exit or process.returncode == expected else None

    def keys(self, settings=None):
        return [f"{key}={value}" for key, value in ((_TINY if self.quick else {}) | (settings or {})).items()]

    def train(self, name, task, algorithm, settings, **options):
        """Trains under MPS into the folder `name`. Returns the summary, or None if the run failed."""
        run = self.folder / name
        own = {"training.cuda_process_sharing": "mps", "training.export_onnx": False, "training.log_dir": run}
        own["training.no_play"] = self.quick
        words = "train", f"--task={task}", f"--algo={algorithm}", *self.keys(own | settings)
        ended = self.run(*UNDER_MPS, *MPSTRAIN, *words, **options) is not None
        what = "stops" if options else "completes"
        self.checks[f"{name} {what} with its replay intact"] = ended and is_clean(run)
        self.measured[name] = summary(run) if ended else None
        return self.measured[name]

    def expect_learning(self, what, holds):
        if not self.quick:
            self.checks[what] = holds

    def python(self, module):
        return self.run(*UNDER_MPS, sys.executable, "-m", module)

    def record(self):
        return {"checks": self.checks, "measured": self.measured, "commands": self._commands}


def _stop(process, seconds):
    os.killpg(process.pid, signal.SIGTERM)
    try:
        return process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.communicate()
