"""The tutorial for a cluster, from its submit on. The platform check `docker` runs its commands that install."""

import pytest

from tests.docs.tutorials import follow
from tests.programs import TINY

pytestmark = pytest.mark.cluster


def test_five_seeds_on_one_gpu(lab, tmp_path):
    keys = TINY | {"algo.algo_params.use_compile": "false"}
    small = f"""
    kubectl() {{
        case "$*" in
            "mpstrain submit"*) set -- "$@" {" ".join(f"{key}={value}" for key, value in keys.items())} ;;
        esac
        command kubectl "$@" -n {lab.namespace}
    }}
    """
    printed = follow("cluster", tmp_path, small, lab.cluster.environment).splitlines()
    members = [line.split() for line in printed if line.startswith("seed-")]
    assert [name for name, *_ in members] == [f"seed-{seed}" for seed in range(1, 6)]
    assert len({int(pid) for _, *pids in members for pid in pids}) == 10
    assert any("serves 10 processes" in line for line in printed)
    assert any('"serverPid"' in line for line in printed)
    assert len([*tmp_path.glob("runs/*/seed-*/run_summary.json")]) == 5
    assert len([*tmp_path.glob("runs/*/report.html")]) == 1
    assert not lab.items("cmt")
