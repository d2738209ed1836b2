import sys
from pathlib import Path

import pytest

from tests.testbed.cache import REPOSITORY

FILES = [
    pytest.param(file, id=file.stem, marks=[pytest.mark.xdist_group("warp")] * (file.stem == "test_built_in_tasks"))
    for file in sorted(Path(__file__).with_name("on_the_gpu").glob("test_*.py"))
]


@pytest.mark.parametrize("file", FILES)
def test_on_the_simulated_gpu_with_values(gpu, file):
    # Uncaptured, or the last words of a process that the GPU ends would be lost.
    gpu.mpstrain("-qs", "-p", "no:cacheprovider", file, program=(sys.executable, "-m", "pytest"), cwd=REPOSITORY)
