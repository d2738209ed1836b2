"""What the installed torch was built for, read from its files: importing it takes seconds."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class TorchBuild:
    cuda_major: int | None = None
    rocm: bool = False


def torch_build() -> TorchBuild:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return TorchBuild()
    try:
        text = Path(spec.origin).with_name("version.py").read_text()
    except OSError:
        return TorchBuild()
    majors = dict(re.findall(r"""^(cuda|hip)\b[^=\n]*=\s*['"](\d+)""", text, re.MULTILINE))
    return TorchBuild(int(majors["cuda"]) if "cuda" in majors else None, "hip" in majors)
