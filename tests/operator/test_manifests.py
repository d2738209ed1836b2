import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.api.pod import PodOptions
from mpstrain.api.spec import Spec
from mpstrain_operator.settings import RunDefaults
from tests.operator.world import SETTINGS, resource, workload

CHANGES = {
    "members": [{"name": "a"}],
    "algorithm": "warpsac",
    "task": "g1_walk_flat",
    "simulator": "torch",
    "device": "cpu",
    "processSharing": "none",
    "replayPipeline": "gpu_resident",
    "iterations": 5,
    "seed": 0,
    "overrides": {"algo.tau": 0.5},
    "probeOnly": True,
    "storage": {"size": "3Gi"},
    "initFrom": {"claimName": "old", "path": "a"},
    "code": {"sha256": "a" * 64},
    "suspend": True,
    "backoffLimit": 0,
    "activeDeadlineSeconds": 5,
}
POD_CHANGES = {
    "image": "own",
    "resources": {"limits": {"cpu": 7}},
    "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
    "mounts": [{"configMapName": "c", "mountPath": "/c"}],
    "shmSize": "64Mi",
    "labels": {"a": "b"},
    "annotations": {"a": "b"},
    "nodeSelector": {"a": "b"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"podAffinity": {}},
    "priorityClassName": "high",
    "schedulerName": "volcano",
    "imagePullSecrets": [{"name": "s"}],
    "serviceAccountName": "s",
    "runAsUser": 5,
    "fsGroup": 5,
    "terminationGracePeriodSeconds": 0,
}


def pod_of(document, allocation="dra", settings=SETTINGS):
    return workload(document, allocation, settings)[-1]["spec"]["template"]["spec"]


def test_every_spec_field_changes_something():
    # The plan reads these two itself.
    covered = {*CHANGES, "pod", "startDeadlineSeconds", "ttlSecondsAfterFinished"}
    assert covered == {field.alias for field in Spec.model_fields.values()}
    assert set(POD_CHANGES) == {field.alias for field in PodOptions.model_fields.values()}
    specs = [
        {},
        *({name: value} for name, value in CHANGES.items()),
        *({"pod": {n: v}} for n, v in POD_CHANGES.items()),
    ]
    assert len({json.dumps(workload(resource(**spec))) for spec in specs}) == len(specs)


@given(
    st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]))
    | st.sampled_from(["{{ 1 }}", "no", "$(HOME)", "!value '0'", "a\n- b"])
)
def test_text_changes_nothing_but_its_own_place(text):
    def built(word):
        own = {"env": [{"name": "A", "value": word}], "annotations": {"note": word}}
        return json.dumps(workload(resource(task="own:task", overrides={"env.note": word}, pod=own)))

    plain, expanded = json.dumps(text)[1:-1], json.dumps(text.replace("$", "$$"))[1:-1]
    first, *rest = built("MARK").split("MARK")
    assert built(text) == first + plain + expanded.join(rest)


@pytest.mark.parametrize("allocation", ["dra", "devicePlugin", "inContainer"])
def test_a_users_image_variables_and_mounts_reach_the_trainer_alone(allocation):
    own = {name: POD_CHANGES[name] for name in ("image", "env", "mounts")}
    pod, plain = pod_of(resource(pod=own), allocation), pod_of(resource(), allocation)
    assert pod.get("initContainers") == plain.get("initContainers")
    assert "gpu-env" not in {mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    assert pod["automountServiceAccountToken"] is False


def test_with_the_device_plugin_one_container_requests_the_gpu_and_none_is_shown_another():
    def requesting(pod):
        containers = *pod.get("initContainers", ()), *pod["containers"]
        return [own["name"] for own in containers if "nvidia.com/gpu" in own["resources"]["limits"]]

    pod, baseline = (pod_of(resource(processSharing=sharing), "devicePlugin") for sharing in ("mps", "none"))
    assert (requesting(pod), requesting(baseline), pod["restartPolicy"]) == (["mps"], ["trainer"], "Never")
    (sidecar,), (trainer,) = pod["initContainers"], pod["containers"]
    (shown,) = (variable for variable in trainer["env"] if variable["name"] == "NVIDIA_VISIBLE_DEVICES")
    assert ("env" in sidecar, shown["valueFrom"]["fileKeyRef"]["volumeName"]) == (False, "gpu-env")


def test_a_cpu_run_gets_no_gpu_and_a_baseline_no_daemon():
    cpu, baseline = pod_of(resource(device="cpu")), pod_of(resource(processSharing="none"), "devicePlugin")
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in cpu["containers"][0]["env"]
    assert not {"initContainers", "resourceClaims", "runtimeClassName", "affinity"} & cpu.keys()
    assert "initContainers" not in baseline
    assert {"name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/mps/pipe"} in baseline["containers"][0]["env"]


def test_a_gpu_runs_kernel_caches_lie_on_its_claim_unless_it_says_otherwise():
    def cache_of(**spec):
        variables = pod_of(resource(**spec))["containers"][0]["env"]
        return next((variable["value"] for variable in variables if variable["name"] == "WARP_CACHE_PATH"), None)

    assert cache_of() == "/runs/kernel_caches_65532/warp"
    assert cache_of(pod={"runAsUser": 7}) == "/runs/kernel_caches_7/warp"
    assert cache_of(pod={"env": [{"name": "WARP_CACHE_PATH", "value": "/mine"}]}) == "/mine"
    assert cache_of(device="cpu") is cache_of(probeOnly=True) is cache_of(storage={"ephemeral": True}) is None


def test_host_pid_replaces_the_shared_pid_namespace():
    settings = SETTINGS.model_copy(update={"gpu": SETTINGS.gpu.model_copy(update={"host_pid": True})})
    both = {"hostPID", "shareProcessNamespace"}
    assert both & pod_of(resource(), settings=settings).keys() == {"hostPID"}
    assert both & pod_of(resource()).keys() == {"shareProcessNamespace"}


def admits(term, labels):
    tests = {
        "Exists": lambda key, _: key in labels,
        "DoesNotExist": lambda key, _: key not in labels,
        "NotIn": lambda key, values: labels.get(key) not in values,
    }
    return all(tests[rule["operator"]](rule["key"], rule.get("values")) for rule in term["matchExpressions"])


@pytest.mark.parametrize(
    ("labels", "is_whole"),
    [
        ({"nvidia.com/mig.strategy": "single", "nvidia.com/gpu.sharing-strategy": "none"}, True),
        ({"nvidia.com/mps.capable": "true"}, False),
        ({"nvidia.com/gpu.sharing-strategy": "time-slicing"}, False),
        ({"nvidia.com/mig.strategy": "single", "nvidia.com/gpu.slices.gi": "1"}, False),
        ({"cloud.google.com/gke-gpu-sharing-strategy": "mps"}, False),
        ({"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, False),
        ({"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}, False),
    ],
)
def test_each_of_a_users_node_terms_keeps_off_nodes_whose_gpus_are_shared_or_split(labels, is_whole):
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": zone, "operator": "Exists"}]} for zone in "ab"]
    pod = pod_of(resource(pod={"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}))
    first, second = pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    found = [admits(term, labels | {zone: ""}) for term, zone in ((first, "a"), (second, "b"), (first, "b"))]
    assert found == [is_whole, is_whole, False]


def test_an_administrators_defaults_are_merged_with_a_runs_own():
    charts = {
        "nodeSelector": {"pool": "training", "zone": "a"},
        "tolerations": [{"key": "sku"}],
        "imagePullSecrets": [{"name": "ours"}],
        "schedulerName": "kai-scheduler",
    }
    defaults = RunDefaults.model_validate(SETTINGS.run_defaults.manifest() | charts)
    own = {"nodeSelector": {"zone": "b"}, "tolerations": [{"key": "spot"}], "imagePullSecrets": [{"name": "mine"}]}
    pod = pod_of(resource(device="cpu", pod=own), settings=SETTINGS.model_copy(update={"run_defaults": defaults}))
    assert {name: pod[name] for name in charts} == charts | {
        "nodeSelector": {"pool": "training", "zone": "b"},
        "tolerations": [{"key": "sku"}, {"key": "spot"}],
        "imagePullSecrets": [{"name": "ours"}, {"name": "mine"}],
    }


def test_autoscalers_leave_a_run_alone_unless_it_says_otherwise():
    karpenter, autoscaler = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"
    for own, expected in (({}, ["true", "false"]), ({karpenter: "false", autoscaler: "true"}, ["false", "true"])):
        found = workload(resource(pod={"annotations": own}))[-1]["spec"]["template"]["metadata"]["annotations"]
        assert [found[karpenter], found[autoscaler]] == expected


def test_a_default_never_contradicts_the_runs_own_amounts():
    own = {"requests": {"memory": "64Gi"}, "limits": {"cpu": "500m"}}
    found = pod_of(resource(device="cpu", pod={"resources": own}))["containers"][0]["resources"]
    assert found["requests"] == found["limits"] == {"cpu": "500m", "memory": "64Gi"}


def test_a_claim_is_one_volume_and_read_only_unless_it_is_written():
    spec = {"storage": {"claimName": "mine"}, "initFrom": {"claimName": "old", "path": "a"}}
    pod = pod_of(
        resource(**spec, pod={"mounts": [{"claimName": name, "mountPath": f"/{name}"} for name in ("mine", "old")]})
    )
    claims = [volume["persistentVolumeClaim"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume]
    assert claims == [{"claimName": "mine", "readOnly": False}, {"claimName": "old", "readOnly": True}]
