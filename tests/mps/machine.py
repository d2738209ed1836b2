"""A workstation with one of the two stand-in drivers, a home of its own, and two GPUs that are not there."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from mpstrain.mps.supervisor import new_pipe_directory
from tests import programs
from tests.testbed.cache import CACHE, REPOSITORY
from tests.testbed.commands import wait_until
from tests.testbed.node.layout import GPUS


def kernel_caches(folder):
    return {name: folder / name for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "WARP_CACHE_PATH")}


@contextlib.contextmanager
def workstation(driver):
    """A machine that is cleaned up afterwards. Its home has a path that is short enough for a socket."""
    machine = Machine(driver, new_pipe_directory())
    with machine.cleanups:
        machine.cleanups.callback(shutil.rmtree, machine.home)
        yield machine


class Machine:
    def __init__(self, driver, home):
        self.driver, self.home, self.pipes = driver, home, home / "pipes"
        self.cleanups = contextlib.ExitStack()
        self.env = {
            "PATH": f"{driver / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": driver / "lib64",
            "SIMULATED_GPUS": ",".join(GPUS),
            "CUDA_VISIBLE_DEVICES": None,
            "XDG_STATE_HOME": home / "state",
            "TMPDIR": home,
        }
        self.state = home / "gpu"
        self.explicit = {"CUDA_MPS_PIPE_DIRECTORY": self.pipes, "CUDA_MPS_LOG_DIRECTORY": self.home}

    def run_torch(self, kernels):
        """Lets torch run on the simulated GPU. Null kernels get caches of their own, which a real GPU must not meet."""
        self.state.mkdir()
        self.env |= {
            "LD_PRELOAD": self.driver / "lib64/libcuda.so.1",
            "PYTHONPATH": f"{self.driver / 'python'}:{REPOSITORY}",
            "SIMULATED_KERNELS": kernels,
            "SIMULATED_STATE": self.state,
        }
        if kernels == "null":
            self.env |= kernel_caches(CACHE / "null-kernels")
        return self

    def mpstrain(self, *words, env=None, **options):
        return programs.mpstrain(*words, env=self.env | (env or {}), **options)

    def started(self, *words, env=None, **options):
        return self.cleanups.enter_context(programs.started(*words, env=self.env | (env or {}), **options))

    def probe(self, env=None, *words, code=3, **options):
        return json.loads(self.mpstrain("probe", "--json", *words, env=env, code=code, **options).stdout)

    def start(self, *words):
        """With `mpstrain mps start`."""
        self.cleanups.callback(self.mpstrain, "mps", "stop", "--all", "--force")
        return json.loads(self.mpstrain("mps", "start", "--json", *words).stdout)

    def bare_daemon(self, env=None, wrapper=()):
        """As a user would start NVIDIA's program by hand, on the first GPU."""
        self.pipes.mkdir(exist_ok=True)
        log = self.cleanups.enter_context((self.home / "control.log").open("w"))
        variables = self.explicit | {"CUDA_VISIBLE_DEVICES": GPUS[0]} | (env or {})
        program = (*wrapper, "nvidia-cuda-mps-control")
        daemon = self.started("-f", program=program, env=variables, stdout=log, stderr=subprocess.STDOUT)
        self.cleanups.callback(daemon.kill)
        wait_until(lambda: self.ask("get_default_active_thread_percentage").stdout, "the daemon", 30, 0.02)
        return daemon

    def ask(self, command):
        return self.mpstrain(program=["nvidia-cuda-mps-control"], env=self.explicit, input=f"{command}\n", code=None)

    def enter(self, monkeypatch):
        """For code that is called in this process."""
        for name, value in self.env.items():
            if value is not None:
                monkeypatch.setenv(name, str(value))
