"""Reads what the installed torch was built for from its files, because importing it takes seconds."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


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
