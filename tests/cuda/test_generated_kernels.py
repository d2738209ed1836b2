"""The kernels that Inductor generates for a GPU."""

import sys
from pathlib import Path

import pytest

from tests.testbed.cache import REPOSITORY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("work", ["updates", pytest.param("steps", marks=pytest.mark.xdist_group("warp"))])
def test_on_the_simulated_gpu_with_interpreted_kernels(simulated, work):
    file = Path(__file__).with_name("generated_kernels") / f"test_{work}.py"
    gpu = simulated.run_torch("interpreted")
    # Uncaptured, or the last words of a process that the GPU ends would be lost. The compiler's log is long.
    options = "-qs", "--tb=short", "-p", "no:cacheprovider", "-p", "no:logging"
    gpu.mpstrain(*options, file, program=(sys.executable, "-m", "pytest"), cwd=REPOSITORY)


WITH_CONSTANTS = """
import torch
from torch._inductor.utils import run_and_get_code

def with_constants(x):
    computed = torch.full_like(x, 1.5) * 4.75
    return x * computed + torch.tensor(2.375, device=x.device) + torch.tensor([8.5, 9.25], device=x.device)

print(*run_and_get_code(torch.compile(with_constants), torch.zeros(3, 2, device="cuda"))[1])
"""


def test_null_kernels_are_compiled_with_their_real_constants(null_gpu, tmp_path):
    caches = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    code = null_gpu.mpstrain("-c", WITH_CONSTANTS, program=[sys.executable], env=caches).stdout
    kernel = "".join(line for line in code.splitlines() if line.lstrip().startswith("tmp"))
    assert [number for number in ("7.125", "2.375", "8.5", "9.25") if number not in kernel] == []
