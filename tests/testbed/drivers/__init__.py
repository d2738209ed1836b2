"""Two stand-ins for a GPU, as folders with `bin/` and `lib64/` that enter by PATH and library path.

`simulated_driver` is all stubs: a server gets ready and clients attach, but no kernel runs.
`real_driver` is NVIDIA's own daemon, server and libcuda behind the stub NVML: the daemon answers
and every server dies. Both show the GPUs listed in `SIMULATED_GPUS` (comma-separated `GPU-...`
UUIDs). `SIMULATED_FAULTS` lists faults for the stubs to act out:

    mig, unlike-gpus, nvml-hangs                            NVML
    cuda-12.2, cuda-hangs, bypasses-mps, ignores-visibility libcuda
    server-exits                                            the MPS server
"""

import shutil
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
        _compile("cuda.c", folder / "lib64" / "libcuda.so.1")

    return cached(f"drivers/simulated-{digest(*sorted(_SOURCES.glob('*.*')))}", build)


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
    _compile("nvml.c", folder / "lib64" / "libnvidia-ml.so.1")


def _install(source, target):
    shutil.copy(source, target)
    target.chmod(0o755)


def _compile(source, library):
    run("cc", "-shared", "-fPIC", "-O1", f"-Wl,-soname,{library.name}", "-o", library, _SOURCES / source)
    library.chmod(0o755)
