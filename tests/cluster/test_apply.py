"""What the API server refuses by itself, and that the Python models refuse the same."""

import json

import pytest
import yaml

from mpstrain.api import documents
from mpstrain.api.errors import InputError
from mpstrain.api.spec import parse_resource
from tests.api.test_documents import CLEAN, SAVED_AS
from tests.cluster.lab import refused, run
from tests.testbed.cache import REPOSITORY
from tests.testbed.demo import EXAMPLES

pytestmark = pytest.mark.cluster

BAD_SPECS = [
    {"task": None},
    {"algorithm": "ppo"},
    {"iteratons": 5},
    {"members": [{"name": "a"}, {"name": "b", "sede": 1}]},
    {"pod": {"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b", "optinal": True}}}]}},
    {"iterations": 0},
    {"device": "cpu", "processSharing": "mps"},
    {"probeOnly": True, "processSharing": "none"},
    {"storage": {"size": "1Gi", "claimName": "mine"}},
    {"storage": {"size": "big"}},
    {"storage": {"ephemeral": True}, "code": {"sha256": "a" * 64}},
    {"storage": {"ephemeral": True}, "initFrom": {"path": "earlier"}},
    {"initFrom": {"claimName": "mine", "path": "../other"}},
    *(
        {"pod": {"env": [{"name": name, "value": "x"}]}}
        for name in ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_VISIBLE_DEVICES", "NVIDIA_X")
    ),
    *(
        {"pod": {"mounts": [{"claimName": "c", "mountPath": path}]}}
        for path in ("/mps/pipe", "/dev/shm", "/a/../mps", "//mps")
    ),
    {"pod": {"mounts": [{"hostPath": "/", "mountPath": "/host"}]}},
    {"pod": {"resources": {"limits": {"nvidia.com/gpu": 2}}}},
    {"pod": {"runAsUser": 0}},
    {"pod": {"labels": {"mpstrain.dev/run": "other"}}},
    {"pod": {"annotations": {"cdi.k8s.io/gpu": "nvidia.com/gpu=all"}}},
]


def dry_run(lab, text):
    return lab.kubectl("create", "--dry-run=server", "-ojson", "-f-", input=text, check=False)


def test_a_bad_resource_is_refused_at_apply_and_by_the_models(lab):
    bad = [run("bad", **{"task": "pendulum"} | spec) for spec in BAD_SPECS] + [
        refused(name) for name in ("a" * 64, "a.b")
    ]
    for document in bad:
        assert dry_run(lab, json.dumps(document)).returncode, document
        with pytest.raises(InputError):
            parse_resource(document)


def test_every_example_is_accepted_and_a_stored_resource_of_format_1_too(lab):
    for path in (*EXAMPLES.glob("*.yaml"), REPOSITORY / "tests/formats/1/resource.json"):
        document = yaml.safe_load(path.read_text())
        stored = dry_run(lab, json.dumps(document | {"metadata": {"name": "example"}}))
        assert stored.returncode == 0, stored.stderr
        assert parse_resource(json.loads(stored.stdout)).spec == documents.read_run_or_keys(str(path)).spec


def test_a_file_means_the_same_through_kubectl_as_it_does_here(lab, tmp_path):
    expected = parse_resource(yaml.safe_load(CLEAN)).spec.request().check()
    for form in (
        "bom",
        "utf-16",
        "crlf",
        "tabs after values",
        "json with tabs",
        "as people write values",
        "nested overrides",
        "anchors",
    ):
        (tmp_path / "run.yaml").write_bytes(SAVED_AS[form])
        stored = lab.kubectl("create", "--dry-run=server", "-ojson", "-f", tmp_path / "run.yaml").stdout
        assert parse_resource(json.loads(stored)).spec.request().check() == expected, form


def test_only_suspend_the_deadlines_and_the_ttl_can_change(lab):
    lab.apply(refused("fixed", suspend=True, seed=1))
    lab.patch("fixed", startDeadlineSeconds=900, activeDeadlineSeconds=900, ttlSecondsAfterFinished=900)
    for change in (
        {"seed": 2},
        {"seed": None},
        {"iterations": 5},
        {"overrides": {"env.typo": 2}},
        {"pod": {"image": "x"}},
    ):
        answer = lab.kubectl("patch", "cmt/fixed", "--type=merge", "-p", json.dumps({"spec": change}), check=False)
        assert f"{next(iter(change))} cannot change after creation" in answer.stderr
    typo = lab.kubectl("patch", "cmt/fixed", "--type=merge", "-p", '{"spec": {"suspnd": false}}', check=False)
    assert "unknown field spec.suspnd" in typo.stderr


def test_what_only_the_operator_can_check_fails_before_any_pod(lab):
    cases = {
        "Did you mean algo.num_envs?": {"overrides": {"algo.num_env": 4}},
        "set processSharing: none": {"task": "gym:Hopper-v5"},
        "unknown field": {"pod": {"affinity": {"nodeAfinity": {}}}, "storage": {"ephemeral": True}},
    }
    lab.apply(*(run(f"bad-{i}", **{"task": "pendulum"} | spec) for i, spec in enumerate(cases.values())))
    for index, said in enumerate(cases):
        assert said in lab.until(f"bad-{index}", phase="Failed", reason="InvalidSpec")["status"]["message"]
    assert not lab.items("jobs,pods,pvc")
