"""What `delete` says that it would destroy, and what it refuses to."""

import json
from types import SimpleNamespace

import pytest

from kubectl_mpstrain import delete, remote, resume
from kubectl_mpstrain.locate import Run
from mpstrain.api.errors import InputError
from tests.operator.world import with_job


def describe(world, others=(), claim=None):
    resources = [world.resource, *others]
    stand_in_kubectl = SimpleNamespace(get=lambda _: resources, get_one=lambda *_: claim or world.claim)
    return "\n".join(delete.describe(stand_in_kubectl, [Run.of(world.resource)]))


@pytest.fixture
def finished():
    world = with_job()
    world.attempt()
    return world


def test_a_claim_is_to_go_only_if_the_operator_made_it_and_no_other_run_names_it(finished):
    name = finished.claim["metadata"]["name"]
    reader = {"metadata": {"name": "reader"}, "spec": {"pod": {"mounts": [{"claimName": name}]}}}
    said = describe(finished), describe(finished, [reader]), describe(finished, claim={"metadata": {"name": name}})
    assert [f"the claim {name}, unless" in text for text in said] == [True, False, False]


def test_results_stay_until_the_retry_that_starts_from_them_has_a_checkpoint(finished):
    retry = resume.successor(finished.resource, {"iterations": "99"})
    with pytest.raises(InputError, match="no checkpoint of its own"):
        describe(finished, [retry])
    retry["status"] = {"output": finished.resource["status"]["output"] | {"path": "its-own"}}
    assert "unless" not in describe(finished, [retry])


def test_all_that_is_not_ours_counts_as_results(tmp_path, capsys):
    for name in ("mine", "theirs", "datasets", "code", "init", "kernel_caches_65532", "lost+found"):
        (tmp_path / name / "inside").mkdir(parents=True)
    remote.remove(str(tmp_path), "mine", "never-written")
    assert json.loads(capsys.readouterr().out) == ["datasets", "theirs"]
