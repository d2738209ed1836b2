"""`make gpu-pack`: the wheels that a GPU machine with no network lacks, in pieces that are small enough to send.

That machine has torch, numpy, typer, rich, onnx and tensorboard. Unpacking needs only Python's own library.
"""

import io
import math
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from tests.testbed.cache import REPOSITORY, cached, digest

PIECES = Path("dist/gpu-pack")
# A transfer may be limited to 64 MiB, and the checkout may have to travel in it too.
PIECE_BYTES = 56 * 2**20
_WHEELS = (
    *("nvidia-ml-py", "packaging", "platformdirs", "psutil", "pyyaml", "safetensors", "xxhash"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-extensions", "typing-inspection"),
    *("mujoco", "mujoco-core", "mujoco-warp", "warp-lang", "absl-py", "etils", "zipp"),
    *("onnxruntime", "flatbuffers", "onnxscript", "onnx-ir", "ml-dtypes"),
    # It holds the G1's model.
    "mjlab==1.6.1",
)


def download(python, folder):
    """Takes the versions of the trainer's image, for x86-64 Linux with the glibc of Ubuntu 22.04 or later."""
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", *(f"_2_{n}" for n in range(17, 36)))]
    options = "--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"
    pins = f"--constraint={REPOSITORY / 'images/trainer/requirements.txt'}"
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *platforms, pins, *_WHEELS], check=True)


def pack(wheels, python, piece_bytes=PIECE_BYTES):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for wheel in wheels:
            tar.add(wheel, wheel.name)
    shutil.rmtree(PIECES, ignore_errors=True)
    PIECES.mkdir(parents=True)
    pieces = _names(python, math.ceil(archive.tell() / piece_bytes))
    archive.seek(0)
    for piece in pieces:
        piece.write_bytes(archive.read(piece_bytes))
    return pieces


def unpack():
    """Puts the pieces for this Python, if there are any, on its path and its children's. Nothing is installed."""
    python = "{}.{}".format(*sys.version_info)
    if not (found := sorted(PIECES.glob(f"python{python}-*"))):
        return
    pieces = _names(python, int(found[0].name.rpartition("-")[2]))
    if missing := [str(piece) for piece in pieces if piece not in found]:
        sys.exit(f"gpu-check: the pack lacks {', '.join(missing)}. Send every piece that `make gpu-pack` wrote.")

    def extract(folder):
        with tarfile.open(fileobj=io.BytesIO(b"".join(piece.read_bytes() for piece in pieces))) as tar:
            for wheel in tar:
                zipfile.ZipFile(tar.extractfile(wheel)).extractall(folder)

    try:
        folder = str(cached(f"gpu-pack/{digest(*pieces)}", extract))
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        sys.exit(f"gpu-check: the pieces in {PIECES}/ are damaged ({error}). Send them again.")
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))


def _names(python, count):
    return [PIECES / f"python{python}-piece-{number}-of-{count}" for number in range(1, count + 1)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        download(sys.argv[1], scratch)
        for written in pack(sorted(Path(scratch).iterdir()), sys.argv[1]):
            print(f"{written}  {written.stat().st_size / 2**20:.0f} MiB")
