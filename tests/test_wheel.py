"""The built wheel, outside the checkout. Its dependencies are this environment's, which saves their download."""

import site
import sys
import zipfile

import pytest

from tests.programs import mpstrain, training
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_trains_and_exports(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, REPOSITORY)
    (wheel,) = tmp_path.glob("*.whl")
    for top in ("trainer", "operator"):
        files = (path for path in (REPOSITORY / top).rglob("*") if path.is_file() and path.suffix != ".pyc")
        assert {str(path.relative_to(REPOSITORY / top)) for path in files} <= {*zipfile.ZipFile(wheel).namelist()}
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "venv/bin/python",
        "install",
        "--no-deps",
        "--no-index",
        wheel,
    )
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    # A folder that is added this way has its own .pth files left unread, so the checkout stays out of reach.
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    options = {"env": {"PYTHONPATH": ""}, "cwd": tmp_path}
    mpstrain(*training("run"), program=[tmp_path / "venv/bin/mpstrain"], **options)
    mpstrain("export", "run", program=[tmp_path / "venv/bin/mpstrain"], **options)
    assert (tmp_path / "run/policy.onnx").exists()
    assert "submit" in mpstrain("--help", program=[tmp_path / "venv/bin/kubectl-mpstrain"], **options).stdout
