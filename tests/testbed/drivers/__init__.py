"""Two stand-ins for a GPU, as folders with `bin/` and `lib64/` that enter by PATH and library path.

`real_driver` is NVIDIA's own daemon, server and libcuda behind a stub NVML: the daemon answers and every server
dies. `simulated_driver` is all ours: a server gets ready, clients attach, and a CUDA build of torch runs on it
once its libcuda is preloaded and Python imports its `python/`. Variables tell both what to be:

    SIMULATED_GPUS      comma-separated `GPU-...` UUIDs
    SIMULATED_KERNELS   values, the default: results are computed on the CPU
                        interpreted: so are those of the kernels that Inductor generates
                        null: launches are only checked and counted, and results are zero
    SIMULATED_COMPILER  nvrtc: with null kernels, Warp really compiles
                        trace: with values, torch.compile really traces
    SIMULATED_ARCHITECTURE  75, 80, 89 or 120: what torch and Warp take the GPU for, in place of sm_90
    SIMULATED_STATE     a folder where each process with a context keeps its counts
    SIMULATED_MEMORY_MIB  each GPU's memory, as NVML reports it
    SIMULATED_FAULTS    mig, unlike-gpus, old-gpu, first-gpu-lost, nvml-hangs             NVML
                        cuda-12.2, cuda-hangs, bypasses-mps, ignores-visibility           libcuda
                        server-exits, server-waits-for-a-client, server-never-logs-ready  the MPS server
"""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.testbed import debian
from tests.testbed.cache import cached, digest
from tests.testbed.commands import Unavailable, run

_SUITES = {535: "bookworm", 550: "trixie"}
_SOURCES = Path(__file__).parent / "simulated"
REAL_VERSIONS = tuple(_SUITES)


def simulated_driver() -> Path:
    def build(folder):
        programs = {part: _SOURCES / f"{part}.py" for part in ("control", "server")}
        _assemble(folder, programs)
        _compile(folder / "lib64/libcuda.so.1", "driver.c", "device.cpp", "runtime.cpp", "libraries.cpp")
        shutil.copytree(_SOURCES / "python", folder / "python")

    sources = sorted(path for path in _SOURCES.rglob("*.*") if path.suffix != ".pyc")
    return cached(f"drivers/simulated-{digest(*sources)}", build)


def real_driver(version: int) -> Path:
    """NVIDIA's files are proprietary: they stay in the cache, and nothing is installed."""

    def download(folder):
        debian.unpack(_SUITES[version], "non-free", ["nvidia-cuda-mps", "libcuda1"], folder)

    def build(folder):
        packages = cached(f"drivers/packages-{version}", download)

        def find(pattern):
            for path in packages.rglob(pattern):
                if path.is_file() and not path.is_symlink():
                    return path
            raise Unavailable(f"Debian {_SUITES[version]} no longer ships {pattern}")

        _assemble(folder, {part: find(f"nvidia-cuda-mps-{part}") for part in ("control", "server")})
        _install(find(f"libcuda.so.{version}.*"), folder / "lib64" / "libcuda.so.1")

    return cached(f"drivers/real-{version}-{digest(_SOURCES / 'nvml.c', _SOURCES / 'gpus.h')}", build)


def _assemble(folder, programs):
    for directory in (folder, folder / "bin", folder / "lib64"):
        directory.mkdir(exist_ok=True)
        directory.chmod(0o755)
    for part, source in programs.items():
        _install(source, folder / "bin" / f"nvidia-cuda-mps-{part}")
    _compile(folder / "lib64/libnvidia-ml.so.1", "nvml.c")


def _install(source, target):
    shutil.copy(source, target)
    target.chmod(0o755)


def _compile(library, *sources):
    options = ["-shared", "-fPIC", "-O1", f"-Wl,-soname,{library.name}", "-o", library]
    with_runtime = [f"-I{_cuda_headers()}", "-lstdc++"] if "runtime.cpp" in sources else []
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    if with_runtime and not shutil.which("c++"):
        raise Unavailable("it needs a C++ compiler, such as g++")
    run("cc", *options, *(_SOURCES / source for source in sources), *with_runtime)
    library.chmod(0o755)


def _cuda_headers():
    if not (triton := find_spec("triton")):
        raise Unavailable("it needs a CUDA build of torch, which brings CUDA's headers")
    return Path(triton.origin).parent / "backends/nvidia/include"
