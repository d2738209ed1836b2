import pytest

from tests.docs.tutorials import follow
from tests.programs import TINY

pytestmark = pytest.mark.slow

# So small a policy falls, and the gate then exits with 1.
SMALL = f"""
mpstrain() {{
    case "$*" in
        train*) command mpstrain "$@" {" ".join(f"{key}={value}" for key, value in TINY.items() if "algo" in key)} ;;
        play*) command mpstrain "$@" --max-steps=3 ;;
        *--robustness) command mpstrain "$@" --tries=1 || test $? = 1 ;;
        sim2sim*) command mpstrain "$@" --seconds=0.1 ;;
        *) command mpstrain "$@" ;;
    esac
}}
"""


def test_a_robot_that_walks(tmp_path):
    printed = follow("walk", tmp_path, SMALL)
    assert "of 29 commands meet the bar" in printed
    for result in ("g1_walk_flat.check.png", "runs/walk/play.mp4", "runs/walk/report.html"):
        assert (tmp_path / result).stat().st_size > 1000


def test_your_own_robot(tmp_path):
    printed = follow("own-robot", tmp_path, SMALL)
    assert "the gate" in printed.splitlines()[-1]
    for result in ("dog.check.png", "walk/play.mp4", "dog-v1/exported/policy.onnx", "dog-v1/params/deploy.yaml"):
        assert (tmp_path / "runs/dog" / result).stat().st_size > 1000
