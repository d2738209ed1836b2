"""The stages, in their order. Each starts daemons of its own, and changes none of the card's settings."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec

from mpstrain.contract.algo_params import PARAMS
from tests.programs import is_clean, summary

MPSTRAIN = (sys.executable, "-m", "mpstrain")
UNDER_MPS = (*MPSTRAIN, "mps", "run", "--")
_STAGE_S = 460


class Stage:
    def __init__(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder, self.checks, self.measured, self.skipped = folder, {}, {}, None
        self._commands, self._deadline = [], time.monotonic() + _STAGE_S

    def run(self, *words):
        """Its output, or None if it failed."""
        command, left = [str(word) for word in words], self._deadline - time.monotonic()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, process_group=0, **pipes) as process:
            try:
                output, said = process.communicate(timeout=max(left, 0))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGTERM)
                output, said = process.communicate()
                said += "\nThe stage ran out of time."
        self._commands.append({"command": command[1:], "exit": process.returncode, "stderr": said[-4000:]})
        return None if process.returncode else output

    def record(self):
        return {"checks": self.checks, "measured": self.measured, "commands": self._commands}


def probe(stage):
    found = json.loads(stage.run(*UNDER_MPS, *MPSTRAIN, "probe", "--json") or "{}")
    replies = json.loads(stage.run(*UNDER_MPS, sys.executable, "-m", "tests.gpu.replies") or "{}")
    stage.measured = {"probe": found, **replies}
    stage.checks["the probe passes under a daemon"] = found.get("validated", False)
    stage.checks["both client PIDs are in the daemon's list"] = found.get("checks", {}).get("clients") == "passed"
    stage.checks["the daemon's replies were recorded"] = bool(replies)


def pendulum(algorithm, stage):
    for pipeline in ("cpu_pinned_double_buffer", "gpu_resident"):
        for compiled in (False, True):
            name = f"{pipeline}-{'compiled' if compiled else 'eager'}"
            keys = f"training.replay_pipeline={pipeline}", f"algo.algo_params.use_compile={compiled}"
            # In bfloat16, as the G1 recipes are.
            keys += "algo.algo_params.precision=auto", "training.cuda_process_sharing=mps", "training.export_onnx=false"
            run = stage.folder / name
            done = stage.run(
                *UNDER_MPS,
                *MPSTRAIN,
                "train",
                "--task=pendulum",
                f"--algo={algorithm}",
                *keys,
                f"training.log_dir={run}",
            )
            stage.checks[f"{name} completes with its replay intact"] = done is not None and is_clean(run)
            if done is not None:
                found = stage.measured[name] = summary(run)
                stage.checks[f"{name} scores above -200"] = (found["evaluation"] or {}).get("mean_return", -1e9) > -200
                stage.checks[f"{name} ran as asked"] = found["runtime_manifest"]["execution"]["cuda_graph"] == compiled


def replay(stage):
    stage.measured = json.loads(stage.run(*MPSTRAIN, "bench", "replay", "--device=cuda", "--json") or "{}")
    stage.checks["both pipelines were timed"] = bool(stage.measured)


def sharing(task, target, stage):
    if task != "pendulum" and not find_spec("mujoco_warp"):
        stage.skipped = "(mujoco-warp is not installed)"
        return
    output, threshold = stage.folder / "sharing.json", [f"--threshold={target}"] if target else []
    done = stage.run(*MPSTRAIN, "bench", "sharing", f"--task={task}", f"--output={output}", *threshold)
    stage.checks[f"MPS gains {target}%" if target else "both arms ran"] = done is not None
    with contextlib.suppress(FileNotFoundError):
        stage.measured = json.loads(output.read_text())


STAGES = {
    "probe": probe,
    **{algorithm: partial(pendulum, algorithm) for algorithm in PARAMS},
    "replay": replay,
    "sharing": partial(sharing, "pendulum", None),
    "g1-tracking": partial(sharing, "g1_motion_tracking", 10),
    "g1-walk": partial(sharing, "g1_walk_flat", 20),
}
