import json
import sys
import sysconfig

import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.cuda import toolchain
from mpstrain.cuda.fast_path import accelerate
from tests.programs import mpstrain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's compilers are checked")


@pytest.mark.parametrize(("cuda", "variable", "usual"), [(True, "CC", "gcc"), (False, "CXX", "g++")])
def test_each_thing_that_is_missing_is_named_with_its_fix(monkeypatch, tmp_path, cuda, variable, usual):
    def complaint():
        with pytest.raises(InputError) as raised:
            toolchain.check_compiler(cuda=cuda)
        assert raised.value.reason == "CompilerMissing"
        return raised.value.message

    monkeypatch.delenv(variable, raising=False)
    assert toolchain.check_compiler(cuda=cuda).endswith(usual)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert f"Python.h, which is not in {tmp_path}" in complaint()
    assert f"apt install python3.{sys.version_info.minor}-dev" in complaint()
    (tmp_path / "Python.h").write_text("#include <absent.h>\n")
    assert "absent.h" in complaint()
    monkeypatch.setenv("PATH", "/nowhere")
    assert f"there is no {usual} on PATH. Install {usual}" in complaint()
    monkeypatch.setenv(variable, "absent-cc")
    assert f"{variable} is absent-cc" in complaint()


def test_a_failure_to_compile_is_put_down_to_the_compiler_only_if_that_is_missing(monkeypatch):
    def build(compiled):
        if compiled:
            raise RuntimeError("Command '['gcc']' returned non-zero exit status 1")
        return [int]

    def how(required=False):
        return accelerate(build, int, compiled=True, graphed=False, required=required)[1]

    assert how().fallback.startswith("Compiling failed")
    monkeypatch.setenv("CC", "absent-cc")
    assert how().fallback.startswith("Compiling failed")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert how().fallback.startswith("CompilerMissing: torch.compile needs a C compiler, and CC is absent-cc")
    with pytest.raises(InputError, match="CompilerMissing"):
        how(required=True)


def test_the_doctor_sees_a_missing_compiler():
    checks = json.loads(mpstrain("mps", "doctor", "--json", env={"CC": "absent-cc"}, code=1).stdout)["checks"]
    assert [(check["result"], check["reason"]) for check in checks if check["check"] == "compiler"] == [
        ("failed", "CompilerMissing")
    ]
