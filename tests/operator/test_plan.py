"""The planner's policies, each seen through the real reconciler."""

import json

import pytest

from mpstrain.api.report import encode
from mpstrain.api.spec import parse_resource
from mpstrain_operator.controller import events
from mpstrain_operator.controller.writer import merge_patch
from tests.operator.api_stand_in import Fault
from tests.operator.world import CREATE_JOB, DELETE_JOB, DELETE_POD, KEY, PATCH_RECORD, World, full_report, with_job
from tests.testbed.cache import REPOSITORY

GOOD = encode(full_report("pod-1")).decode()
UNUSABLE = {
    "empty": "",
    "cut short": GOOD[:-20],
    "huge": GOOD + " " * 10_000,
    "not JSON": "Traceback (most recent call last):",
    "not an object": "[1]",
    "too deep": "[" * 4000,
    "from another pod": GOOD.replace("pod-1", "pod-2"),
    "of a newer version": GOOD.replace('"version":1', '"version":2'),
    "with a count that is text": GOOD.replace('"occupancy":0', '"occupancy":"0"'),
    "with NaN": GOOD.replace("-1.5", "NaN"),
    "with half a surrogate": GOOD.replace("gpu_resident", "\\ud800"),
}


def outcome(world):
    return world.status.phase, world.status.reason


def test_a_validated_run_succeeds_and_tells_each_transition_once():
    world, told = World(), []
    for step in (lambda: None, world.add_pod, world.start_trainer, world.end_trainer, world.end_pod):
        step()
        for _ in range(2):
            before = world.status
            world.reconcile()
            told += [reason for _, reason, _ in events.transitions(before, world.status)]
    true = {condition.type for condition in world.status.conditions if condition.status == "True"}
    assert true == {"Started", "MpsDaemonReady", "MpsValidated", "ReplayIntact", "Complete"}
    assert told == ["JobCreated", "TrainerStarted", "Validated", "Completed"]
    assert (
        f"server PID 7 serves learner 8 and collector 9 on GPU {'A' * 32}"
        in world.status.condition("MpsValidated").message
    )


@pytest.mark.parametrize("flaw", UNUSABLE)
def test_an_unusable_report_proves_nothing_live_or_last(flaw):
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.reconcile(report=UNUSABLE[flaw].encode())
    world.end_trainer(message=UNUSABLE[flaw])
    world.end_pod()
    world.reconcile()
    assert world.condition("MpsValidated") == world.condition("ReplayIntact") == ("Unknown", "NoEvidence")
    assert outcome(world) == ("Failed", "EvidenceLost")
    assert "run-1a2b3c4d/run_summary.json" in world.status.message


@pytest.mark.parametrize(
    "claim",
    [
        {"collector_gpu_uuid": "B" * 32},
        {"server_pid": None},
        {"collector_pid": 8},
        {"effective": None},
        {"checks": {"clients": "passed"}},
    ],
)
def test_a_claim_that_its_own_measurements_contradict_is_false(claim):
    world = with_job()
    world.attempt(cuda_process_sharing=claim)
    assert outcome(world) == ("Failed", "InconsistentEvidence")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"replay_ingress": {"release_sequence": 8}}, "SequenceMismatch"),
        ({"replay_ingress": {"occupancy": 1}}, "IngressNotDrained"),
        ({"replay_ingress": {"dropped_batches": 1}}, "BatchesDropped"),
        ({"replay_ingress": {"early_returns": 1}}, "EarlyReturns"),
        ({"shutdown": {"cleanup_errors": ["stuck"]}}, "CleanupFailed"),
    ],
)
def test_replay_intact_says_which_part_failed(changes, reason):
    world = with_job()
    world.attempt(**changes)
    assert world.condition("ReplayIntact") == ("False", reason)


@pytest.mark.parametrize(
    ("replaced", "expected"), [(False, ("Succeeded", "Completed")), (True, ("Failed", "EvidenceLost"))]
)
def test_a_stored_validation_stands_for_its_own_pod_alone(replaced, expected):
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.reconcile(report=world.live_report())
    if replaced:
        world.end_trainer(1)
        world.end_pod()
        world.add_pod()
    world.end_trainer()
    world.end_pod()
    world.pods.clear()
    world.reconcile()
    assert outcome(world) == expected
    assert world.condition("ReplayIntact")[0] == "Unknown"


@pytest.mark.parametrize("survivor", [0, 1])
@pytest.mark.parametrize("watched", [True, False])
def test_of_two_pods_at_once_the_one_that_kubernetes_keeps_speaks_for_the_run(survivor, watched):
    world = with_job()
    for _ in range(2):
        world.add_pod()
        world.start_trainer()
    kept, surplus = world.pods[survivor], world.pods[1 - survivor]
    world.pods[:] = [surplus]
    world.reconcile()
    surplus["metadata"]["deletionTimestamp"] = world.stamp()
    world.end_trainer(143, state="interrupted")
    world.end_pod()
    world.pods.append(kept)
    for _ in range(2 * watched):
        world.reconcile()
        assert (world.status.phase, world.status.pod.uid) == ("Running", kept["metadata"]["uid"])
    world.end_trainer()
    world.end_pod()
    world.reconcile()
    assert (world.status.phase, world.status.attempts) == ("Succeeded", 2)
    assert world.status.evidence.pod_uid == kept["metadata"]["uid"]


def test_live_progress_never_goes_back():
    world = with_job()
    world.add_pod()
    world.start_trainer()
    for iteration in (5, 3):
        world.reconcile(report=world.live_report(progress={"iteration": iteration}))
        assert world.operator.reports.address == "10.0.0.1"
    assert world.status.progress.summary == "5/9"


def test_lost_mps_is_retried_in_a_new_pod_until_the_limit():
    world, lost = with_job(backoffLimit=1), {"state": "failed", "error": {"reason": "MpsLost", "message": "gone"}}
    world.attempt(1, **lost)
    assert (world.condition("MpsValidated"), world.condition("Started"), world.status.retries) == (
        ("False", "MpsLost"),
        ("False", "BackingOff"),
        1,
    )
    world.attempt(1, **lost)
    assert (outcome(world), world.status.retries, world.status.attempts) == (("Failed", "MpsLost"), 1, 2)
    assert (world.condition("Stalled")[0], world.condition("Reconciling")[0]) == ("True", "False")


@pytest.mark.parametrize(
    ("message", "code", "reason"), [(None, 1, "ServerUnavailable"), ("its last line", 0, "DaemonFailed")]
)
def test_a_sidecar_that_cannot_start_ends_a_fresh_run(message, code, reason):
    world = with_job()
    world.add_pod()
    world.fail_sidecar(*([message, code] if message else []))
    assert world.reconcile().write == DELETE_JOB
    assert (outcome(world), world.condition("MpsDaemonReady")) == (("Failed", reason), ("False", reason))


def test_a_sidecar_that_cannot_start_costs_a_validated_run_one_pod():
    world = with_job()
    world.attempt(143, state="interrupted")
    world.add_pod()
    world.fail_sidecar()
    assert world.reconcile().write == DELETE_POD
    assert world.reconcile().write is None
    world.end_pod()
    world.attempt()
    assert (outcome(world), world.status.retries, world.status.last_failure.reason) == (
        ("Succeeded", "Completed"),
        1,
        "ServerUnavailable",
    )


@pytest.mark.parametrize(
    ("code", "write", "phase"),
    [(0, DELETE_JOB, "Succeeded"), (2, DELETE_JOB, "Failed"), (1, DELETE_POD, "Running")],
)
def test_a_pod_that_outlives_its_trainer_is_stopped(code, write, phase):
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.end_trainer(code)
    world.wait(world.reconcile().requeue_after)
    assert (world.reconcile().write, world.status.phase) == (write, phase)


def test_queue_time_is_no_part_of_the_start_deadline():
    world = with_job({"kueue.x-k8s.io/queue-name": "q"}, startDeadlineSeconds=60, suspend=True)
    world.wait(1000)
    assert world.reconcile().write is None
    assert (outcome(world), world.condition("Suspended")) == (("Queued", "Queued"), ("False", "ManagedByQueue"))
    world.job["spec"]["suspend"], world.job["status"]["startTime"] = False, world.stamp()
    world.wait(59)
    assert (world.reconcile().write, world.status.phase) == (None, "Pending")
    world.wait(1)
    assert (world.reconcile().write, world.status.reason) == (DELETE_JOB, "StartDeadlineExceeded")


def test_a_name_that_is_taken_or_a_refused_job_is_waited_out():
    world = World()
    world.server.faults[CREATE_JOB] = Fault(403, "Forbidden", 'jobs.batch "run" is forbidden: exceeded quota: jobs')
    assert world.reconcile().requeue_after > 0
    assert world.condition("Started") == ("False", "QuotaExceeded")
    world.job = {"metadata": KEY._asdict() | {"uid": "someone else's"}}
    assert world.reconcile().requeue_after > 0
    assert (world.jobs_made, world.status.job, world.condition("Started")) == (0, None, ("False", "NameTaken"))
    assert world.job["metadata"]["uid"] == "someone else's"
    world.job = None
    world.reconcile()
    assert (world.jobs_made, world.status.job.uid) == (1, "job-1")


def test_a_status_patch_removes_what_has_gone_and_spares_what_it_does_not_know():
    assert merge_patch({"a": {"b": 1, "c": 2}, "d": 3}, {"a": {"b": 4}}) == {"a": {"b": 4, "c": None}, "d": None}


def test_a_stored_resource_of_format_1_opens_whole_and_is_left_alone():
    world = World()
    world.resource = json.loads(
        (REPOSITORY / "tests/formats/1/resource.json").read_text().replace("trains-0", KEY.name)
    )
    world.resource["metadata"] |= KEY._asdict()
    assert world.status.manifest() == world.resource["status"]
    assert parse_resource(world.resource).spec.manifest().items() >= world.resource["spec"].items()
    assert [world.reconcile().requests for _ in range(2)] == [[PATCH_RECORD], []]
    stored = world.status
    world.restore(with_status=False)
    world.reconcile()
    assert (world.status.output.path, "--recall" in json.dumps(world.job)) == (stored.output.path, True)


@pytest.mark.parametrize("version", [2, 3], ids=["a pack of format 2", "a run with measures of format 3"])
def test_a_stored_resource_opens_whole_and_is_restored_from_its_record_alone(version):
    world = World()
    world.resource = json.loads((REPOSITORY / f"tests/formats/{version}/resource.json").read_text())
    stored = world.status
    assert stored.manifest() == world.resource["status"]
    world.restore(with_status=False)
    world.reconcile()
    assert (world.status.output, "--recall" in json.dumps(world.job)) == (stored.output, True)
    world.attempt()
    assert (world.status.phase, world.status.members) == ("Succeeded", stored.members)


def test_a_job_that_was_restored_under_a_new_uid_is_not_the_runs():
    world = with_job()
    world.job["metadata"]["uid"] = "restored from a backup"
    assert (world.reconcile().write, outcome(world)) == (DELETE_JOB, ("Failed", "JobDeleted"))


def test_a_run_is_suspended_only_once_no_pod_holds_its_gpu():
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.change_spec(suspend=True)
    for _ in range(2):
        world.reconcile()
    assert (world.status.phase, world.condition("Suspended")) == ("Running", ("False", "Suspending"))
    world.pods.clear()
    world.job["status"]["terminating"] = 1
    world.reconcile()
    assert world.condition("Suspended") == ("False", "Suspending")
    world.job["status"]["terminating"] = 0
    world.reconcile()
    assert (world.status.phase, world.condition("Suspended")) == ("Suspended", ("True", "Suspended"))


def test_a_run_with_no_pod_is_suspended_even_if_nothing_else_touches_its_job():
    world = with_job()
    world.operator.work_until_idle()
    world.change_spec(suspend=True)
    world.operator.work_until_idle()
    assert world.status.phase == "Suspended"


def test_an_eviction_is_no_failure_even_if_the_trainer_had_to_be_killed():
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.pod["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
    world.end_trainer(137, message="")
    world.reconcile()
    assert (world.status.pod.exit_code, world.status.last_failure) == (137, None)


@pytest.mark.parametrize(
    ("exit_code", "first_iteration", "node_ran_short", "phase"),
    [(143, 9, False, "Failed"), (143, 8, False, "Pending"), (143, 9, True, "Pending"), (137, 9, False, "Pending")],
)
def test_an_eviction_that_costs_no_retry_ends_a_run_only_if_it_would_be_repeated_in_vain(
    exit_code, first_iteration, node_ran_short, phase
):
    world = with_job()
    world.add_pod()
    world.start_trainer()
    conditions = [{"type": "DisruptionTarget", "status": "True"}] * node_ran_short
    world.pod["status"] |= {"reason": "Evicted", "message": "over its limit", "conditions": conditions}
    world.end_trainer(exit_code, state="interrupted", first_iteration=first_iteration)
    world.end_pod()
    world.reconcile()
    assert (world.status.phase, "over its limit" in world.status.last_failure.message) == (phase, True)


def test_a_new_pod_starts_with_no_evidence():
    world = with_job()
    world.attempt(143, state="interrupted")
    assert world.condition("MpsValidated") == ("True", "Validated")
    world.add_pod()
    world.reconcile()
    assert (world.condition("MpsValidated"), world.status.evidence) == (("Unknown", "NoEvidence"), None)


def test_a_failed_pull_keeps_the_first_message_which_has_the_cause():
    world = with_job()
    world.add_pod()
    for reason, message in (("ErrImagePull", "no such tag"), ("ImagePullBackOff", "backing off")):
        world.pod["status"]["containerStatuses"][0]["state"] = {"waiting": {"reason": reason, "message": message}}
        world.reconcile()
        assert outcome(world) == ("Pending", "ImageUnavailable")
        assert world.status.message.endswith("no such tag")
