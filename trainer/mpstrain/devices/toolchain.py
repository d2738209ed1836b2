"""Checks the host's compiler. Triton and Inductor build Python extensions with it while a run starts."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason

_DEADLINE_S = 60


def check(*, cuda: bool) -> str:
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
