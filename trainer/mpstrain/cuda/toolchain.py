"""Finds out what this machine can run and compile, without importing torch, which takes seconds.

What torch was built for is read from its files. Triton and Inductor build Python extensions with the host's compiler
while a run starts.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from mpstrain.api.errors import InputError, Reason

_DEADLINE_S = 60


@dataclass(frozen=True)
class TorchBuild:
    cuda_major: int | None = None
    rocm: bool = False
    # These are the compute capabilities, as in sm_90, for which torch has machine code, and for which it has PTX.
    binaries: tuple[int, ...] = ()
    ptx: tuple[int, ...] = ()

    def runs_on(self, capability: int) -> bool:
        """Returns whether this build runs on such a GPU, and True if its kernels are unknown.

        Machine code runs on later GPUs of its own generation, and PTX on all later ones.
        """
        native = any(built // 10 == capability // 10 and built <= capability for built in self.binaries)
        return native or any(built <= capability for built in self.ptx) or not (self.binaries or self.ptx)


def torch_build() -> TorchBuild:
    majors = dict(re.findall(r"""^(cuda|hip)\b[^=\n]*=\s*['"](\d+)""", _read("version.py"), re.MULTILINE))
    nvcc_flags = _read("include/ATen/cuda/CUDAConfig.h")
    binaries, ptx = (tuple(map(int, re.findall(rf"code={kind}_(\d+)", nvcc_flags))) for kind in ("sm", "compute"))
    return TorchBuild(int(majors["cuda"]) if "cuda" in majors else None, "hip" in majors, binaries, ptx)


def _read(name: str) -> str:
    """Returns the text of one of torch's files, which is empty where there is no torch or no such file."""
    spec = find_spec("torch")
    try:
        return (Path(spec.origin).parent / name).read_text() if spec and spec.origin else ""
    except OSError:
        return ""


def check_compiler(*, cuda: bool) -> str:
    """Returns the compiler that torch.compile would use, once it has read `Python.h`. Raises InputError otherwise.

    Triton needs one for C to launch its kernels, and Inductor's kernels for the CPU are C++.
    """
    language, variable, usual = ("c", "CC", ("gcc", "clang")) if cuda else ("c++", "CXX", ("g++",))
    named = os.environ.get(variable)
    compiler = next(filter(None, map(shutil.which, [named] if named else usual)), None)
    install = f"Install {usual[0]} (`apt install build-essential`), or name a compiler in {variable}."
    if not compiler:
        found = f"{variable} is {named}, which is not a program" if named else f"there is no {usual[0]} on PATH"
        raise _missing(f"a {language.upper()} compiler, and {found}. {install}")
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    try:
        trial = subprocess.run(
            [compiler, "-E", "-x", language, f"-I{headers}", "-"],
            input="#include <Python.h>\n",
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            timeout=_DEADLINE_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _missing(f"a compiler that works, and {compiler} cannot be run: {error}. {install}") from None
    if trial.returncode == 0:
        return compiler
    if not (headers / "Python.h").exists():
        package = "python{}.{}-dev".format(*sys.version_info)
        raise _missing(f"Python.h, which is not in {headers}. Install Python's headers (`apt install {package}`).")
    said = " ".join(trial.stderr.split())[:300]
    raise _missing(f'a compiler that works, and {compiler} fails on Python.h: "{said}". {install}')


def _missing(what: str) -> InputError:
    return InputError(Reason.COMPILER_MISSING, f"torch.compile needs {what}")
