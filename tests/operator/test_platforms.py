"""What the operator finds out about a cluster, and what it makes of that, through the real reconciler."""

import asyncio
import json

import pytest

from mpstrain.api.spec import AWAITING_CODE, mounted_label
from mpstrain_operator import helm_test
from mpstrain_operator.objects import DRA_VERSIONS, OWN_SUSPENSION_ANNOTATION
from tests.operator.api_stand_in import Fault
from tests.operator.virtual_time import VirtualTimeLoop
from tests.operator.world import CREATE_JOB, PATCH_JOB, SETTINGS, World, with_job

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def named(name, **fields):
    return {
        "metadata": {"name": name, "namespace": "lab", "uid": name, "labels": {"kubernetes.io/hostname": name}}
    } | fields


def pod_spec(world):
    return world.job["spec"]["template"]["spec"]


@pytest.mark.parametrize("served", range(len(DRA_VERSIONS)))
def test_auto_takes_the_newest_version_of_dra_that_is_served(served):
    world = World()
    world.server.unserved_versions = set(DRA_VERSIONS[:served])
    world.reconcile()
    (template,) = world.server.objects["resourceclaimtemplates"]
    assert (world.status.allocation, template["apiVersion"]) == ("dra", DRA_VERSIONS[served])


@pytest.mark.parametrize(("runtime", "allocation"), [("nvidia", "devicePlugin"), (None, "inContainer")])
def test_without_dra_auto_takes_a_sidecar_only_where_nvidias_runtime_will_show_it_the_gpu(runtime, allocation):
    world = World()
    world.server.objects["deviceclasses"] = []
    world.server.objects["runtimeclasses"] = [named(runtime or "gvisor")]
    world.reconcile()
    assert (world.status.allocation, pod_spec(world).get("runtimeClassName")) == (allocation, runtime)


def with_the_device_plugin(versions, allocation="auto"):
    world = World(
        settings=SETTINGS.model_copy(update={"gpu": SETTINGS.gpu.model_copy(update={"allocation": allocation})})
    )
    world.server.objects |= {"deviceclasses": [], "runtimeclasses": [named("nvidia")]}
    world.server.objects["nodes"] = [
        named(version, status={"allocatable": {"nvidia.com/gpu": gpus}, "nodeInfo": {"kubeletVersion": version}})
        for version, gpus in versions.items()
    ]
    return world


@pytest.mark.parametrize(
    ("versions", "file"),
    [
        ({"v1.34.3": "1", "v1.33.0": "0"}, "bare.env"),
        ({"v1.35.0-gke.1": "1", "v1.36.1": "8"}, "quoted.env"),
        ({"v1.35.0": "0"}, "quoted.env"),
        ({"v1.34.3": "1", "v1.35.0": "1"}, None),
        ({"v1.33.5": "1"}, None),
    ],
)
def test_the_trainer_reads_the_env_file_that_every_gpu_node_understands_or_else_there_is_no_sidecar(versions, file):
    world = with_the_device_plugin(versions)
    world.reconcile()
    sources = [variable.get("valueFrom", {}).get("fileKeyRef") for variable in pod_spec(world)["containers"][0]["env"]]
    found = world.status.allocation, [source["path"] for source in sources if source]
    assert found == (("devicePlugin", [file]) if file else ("inContainer", []))


@pytest.mark.parametrize(
    "refusal",
    [
        Fault(422, "Invalid", 'spec.template.spec.containers[0].env[9].valueFrom: Invalid value: ""', field="spec"),
        Fault(400, "BadRequest", 'unknown field "spec.template.spec.containers[0].env[9].valueFrom.fileKeyRef"'),
    ],
)
def test_with_env_files_off_auto_takes_no_sidecar_and_an_explicit_choice_is_refused(refusal):
    auto, explicit = (with_the_device_plugin({"v1.34.3": "1"}, choice) for choice in ("auto", "devicePlugin"))
    for world in (auto, explicit):
        world.server.faults[CREATE_JOB] = refusal
        world.reconcile()
    assert (auto.status.allocation, explicit.job, explicit.status.reason) == ("inContainer", None, "JobRefused")
    assert "EnvFiles" in explicit.status.message


@pytest.mark.parametrize(
    ("devices", "offered", "allocation"), [([1], "8", "dra"), ([], "8", "inContainer"), ([], "0", "dra")]
)
def test_auto_passes_over_a_device_class_with_no_gpu_only_if_the_device_plugin_has_one(devices, offered, allocation):
    world = World()
    world.server.objects["resourceslices"] = [named("n", spec={"driver": "gpu.nvidia.com", "devices": devices})]
    world.server.objects["nodes"] = [named("n", status={"allocatable": {"nvidia.com/gpu": offered}})]
    world.reconcile()
    assert world.status.allocation == allocation


def test_code_that_no_upload_will_bring_is_refused_before_a_gpu_is_taken():
    saved, submitted = (World(code={"sha256": "a" * 64}) for _ in range(2))
    saved.reconcile()
    assert (saved.status.reason, "--code" in saved.status.message, saved.job) == ("InvalidSpec", True, None)
    submitted.resource["metadata"]["annotations"] = {AWAITING_CODE: "true"}
    submitted.reconcile()
    del submitted.resource["metadata"]["annotations"][AWAITING_CODE]
    submitted.reconcile()
    assert submitted.job


def test_an_upload_goes_first_to_the_nodes_that_could_hold_the_run_and_else_asks_as_the_run_does():
    world = World(pod={"nodeSelector": {"pool": "a"}})
    world.resource["metadata"]["annotations"] = {AWAITING_CODE: "true"}
    memory = {"fits": "64Gi", "no-gpu": "64Gi", "no-room-for-the-sidecar": "8Gi"}
    world.server.objects["nodes"] = [named(n, status={"allocatable": {"memory": m}}) for n, m in memory.items()]
    world.server.objects["resourceslices"] = [
        named(
            node, spec={"driver": "other" if node == "no-gpu" else "gpu.nvidia.com", "nodeName": node, "devices": [1]}
        )
        for node in memory
    ]
    world.reconcile()
    known, asking = world.status.upload_placements
    (term,) = known.affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert (term["matchExpressions"][-1]["values"], known.resources, world.job) == (["fits"], None, None)

    del world.resource["metadata"]["annotations"]
    world.reconcile()
    pod = pod_spec(world)
    as_the_run = {name: pod[name] for name in ("nodeSelector", "tolerations", "affinity", "resourceClaims")}
    assert asking.manifest() == as_the_run | {"resources": pod["containers"][0]["resources"]}
    assert (known.node_selector, known.tolerations) == (pod["nodeSelector"], pod["tolerations"])
    assert world.status.upload_placements is None


@pytest.mark.parametrize(("mode", "follows"), [("ReadWriteOnce", True), ("ReadWriteMany", False)])
@pytest.mark.parametrize("spec", [{"initFrom": {"claimName": "old", "path": "a"}}, {"storage": {"claimName": "old"}}])
def test_a_run_follows_a_borrowed_claim_that_attaches_to_one_node(spec, mode, follows):
    world = World(**spec)
    world.server.objects["persistentvolumeclaims"] = [named("old", spec={"accessModes": [mode]})]
    world.reconcile()
    assert mounted_label("old") in world.job["spec"]["template"]["metadata"]["labels"]
    assert (mounted_label("old") in json.dumps(pod_spec(world)["affinity"])) == follows


def test_a_users_own_pod_affinity_is_left_as_it_is():
    own = {REQUIRED: [{"topologyKey": "zone"}]}
    world = with_job(storage={"claimName": "old"}, pod={"affinity": {"podAffinity": own}})
    assert pod_spec(world)["affinity"]["podAffinity"] == own


def test_only_the_operators_own_suspension_is_undone():
    world = with_job(suspend=True)
    world.change_spec(suspend=False)
    assert (world.reconcile().write, world.job["spec"]["suspend"]) == (PATCH_JOB, False)
    world.job["spec"]["suspend"] = True
    assert (world.reconcile().write, world.status.phase) == (None, "Queued")
    for suspend in (True, False):
        world.change_spec(suspend=suspend)
        assert (world.reconcile().write, world.job["spec"]["suspend"]) == (None, True)


def test_a_job_that_the_first_release_suspended_is_resumed():
    world = with_job(suspend=True)
    del world.job["metadata"]["annotations"][OWN_SUSPENSION_ANNOTATION]
    world.change_spec(suspend=False)
    assert (world.reconcile().write, world.job["spec"]["suspend"]) == (PATCH_JOB, False)


@pytest.mark.parametrize(
    ("reason", "seconds", "phase"),
    [("PodStarting", 900, "Succeeded"), ("PodStarting", 1100, "Pending"), ("Unschedulable", 70, "Pending")],
)
def test_helm_test_gives_the_images_pull_a_time_of_its_own(reason, seconds, phase):
    class StandInApi:
        async def get(self, path):
            waiting = asyncio.get_running_loop().time() < seconds
            return {"status": {"phase": "Pending", "reason": reason} if waiting else {"phase": "Succeeded"}}

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        assert runner.run(helm_test.follow(StandInApi(), "path", timeout=60, pull_timeout=1000)).phase == phase
