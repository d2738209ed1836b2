"""The real reconciler against a stand-in API server: which requests it makes, and how it bears lag and faults."""

import pytest

from mpstrain.api.spec import AWAITING_CODE, PLURAL
from mpstrain_operator.objects import PODS, TRAININGS
from tests.operator.api_stand_in import Fault, Request
from tests.operator.world import (
    CREATE_JOB,
    DELETE_JOB,
    KEY,
    PATCH_JOB,
    PATCH_RECORD,
    PATCH_STATUS,
    World,
    with_job,
)

READ_RESOURCE, READ_JOB, READ_PODS, READ_EVENTS = (Request("GET", kind) for kind in (PLURAL, "jobs", "pods", "events"))
LIVE_READ = [READ_RESOURCE, READ_JOB, READ_PODS]
CREATE_CLAIM = Request("POST", "persistentvolumeclaims")
CREATE_GPU_CLAIM = Request("POST", "resourceclaimtemplates")


def test_a_whole_run_costs_these_requests_and_no_more():
    world = World()
    lookups = [Request("GET", plural) for plural in ("deviceclasses", "resourceslices", "nodes")]
    creation = [READ_RESOURCE, *lookups, CREATE_CLAIM, CREATE_GPU_CLAIM, CREATE_JOB]
    for step, requests in (
        (lambda: None, [*creation, PATCH_STATUS, PATCH_RECORD]),
        (world.add_pod, [PATCH_STATUS]),
        (world.start_trainer, [PATCH_STATUS]),
        (world.end_trainer, [PATCH_STATUS, PATCH_RECORD]),
        (world.end_pod, [*LIVE_READ, PATCH_STATUS, PATCH_RECORD]),
    ):
        step()
        assert world.reconcile().requests == requests
        assert world.reconcile(lagging=True).requests == []
    assert world.status.phase == "Succeeded"


def test_a_cache_that_lags_never_gives_a_run_a_second_job():
    world = World(ttlSecondsAfterFinished=0)
    late = world.new_operator()
    late.receive_events()
    world.reconcile()
    world.attempt()
    assert world.job is None
    late.reconcile(KEY)
    assert (world.jobs_made, world.status.phase) == (1, "Succeeded")


def test_a_job_that_the_cache_has_not_seen_yet_is_not_taken_for_deleted():
    world = World()
    late = world.new_operator()
    world.reconcile()
    late.lose_events(len(world.server.watch_events) - 1)
    late.receive_events()
    assert late.cache.observe(KEY).job is None
    late.reconcile(KEY)
    assert world.status.phase == "Pending"


def test_a_job_is_not_deleted_for_a_deadline_that_only_the_cache_has_missed():
    world = with_job(startDeadlineSeconds=60)
    world.add_pod()
    world.start_trainer()
    world.wait(100)
    assert (world.reconcile(lagging=True).write, world.status.phase) == (None, "Running")


def test_a_stale_view_cannot_overwrite_a_newer_status():
    world = with_job()
    world.add_pod()
    late = world.new_operator()
    late.receive_events()
    world.start_trainer()
    world.reconcile()
    assert late.reconcile(KEY) == 0.1
    assert world.status.phase == late.cache.observe(KEY).status.phase == "Running"


def test_the_outcome_is_stored_before_the_job_that_shows_it_is_deleted():
    world = with_job()
    world.add_pod()
    world.fail_sidecar()
    assert world.reconcile().requests == [*LIVE_READ, PATCH_STATUS, DELETE_JOB, PATCH_RECORD]


def test_a_deletion_spares_a_newer_job_of_the_same_name():
    world = with_job(ttlSecondsAfterFinished=0)
    world.server.just_before[DELETE_JOB] = lambda: world.job["metadata"].update(uid="someone else's")
    assert world.attempt().write == DELETE_JOB
    assert world.job is not None


def test_a_deleted_pods_report_survives_a_failed_status_write():
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.end_trainer(143, state="interrupted")
    world.server.commit()
    world.pods.clear()
    world.server.faults[PATCH_STATUS] = Fault()
    world.operator.work_until_idle()
    assert world.status.evidence is None
    world.wait(1)
    world.operator.work_until_idle()
    assert (world.status.evidence.pod_uid, world.operator.cache.observe(KEY).pods) == ("pod-1", [])


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("failing", [READ_RESOURCE, CREATE_CLAIM, CREATE_GPU_CLAIM, CREATE_JOB, PATCH_STATUS])
def test_a_fault_at_any_step_of_creation_is_retried_and_creates_nothing_twice(failing, applied):
    world = World()
    world.server.faults[failing] = Fault(applied=applied)
    world.operator.receive_events()
    world.operator.work_once()
    assert not world.server.faults
    world.wait(0.2)
    world.operator.work_once()
    assert world.server.created == {"persistentvolumeclaims": 1, "resourceclaimtemplates": 1, "jobs": 1}
    assert world.status.job.uid == "job-1"


def test_a_conflict_over_a_quota_is_not_taken_for_a_claim_that_exists():
    world = World()
    world.server.faults[CREATE_CLAIM] = Fault(409, "Conflict", "the quota has changed")
    assert (world.reconcile().requeue_after, world.job) == (0.1, None)


def test_a_name_that_comes_free_in_the_middle_of_a_pass_is_tried_again():
    world = World()
    world.job = {"metadata": KEY._asdict() | {"uid": "someone else's"}}
    world.server.just_before[READ_JOB] = world.server.objects["jobs"].clear
    world.operator.work_until_idle()
    world.wait(1)
    world.operator.work_until_idle()
    assert world.jobs_made == 1


def test_a_job_that_the_api_server_calls_invalid_fails_the_run():
    world = World()
    world.server.faults[CREATE_JOB] = Fault(422, "Invalid", "unknown field nodeAfinity", field="spec")
    world.reconcile()
    assert (world.status.phase, world.status.reason) == ("Failed", "InvalidSpec")
    assert "nodeAfinity" in world.status.message
    assert world.reconcile().requests == []


def test_an_invalid_spec_fails_without_creating_anything():
    world = World(overrides={"algo.gama": 0.9})
    assert (world.reconcile().requests, world.status.reason) == ([PATCH_STATUS, PATCH_RECORD], "InvalidSpec")


@pytest.mark.parametrize("uploaded", [True, False])
def test_a_run_that_awaits_its_code_gets_a_claim_and_no_job(uploaded):
    world = World(startDeadlineSeconds=60)
    world.resource["metadata"]["annotations"] = {AWAITING_CODE: "true"}
    world.operator.work_until_idle()
    claims = {"persistentvolumeclaims": 1, "resourceclaimtemplates": 1}
    assert (world.status.reason, world.server.created) == ("WaitingForCode", claims)
    assert world.status.output.claim_name == "run-1a2b3c4d"
    if uploaded:
        world.resource["metadata"]["annotations"].clear()
    else:
        world.wait(60)
    world.operator.work_until_idle()
    assert (world.jobs_made, world.status.reason) == (
        (1, "WaitingForPod") if uploaded else (0, "StartDeadlineExceeded")
    )


def test_a_change_of_the_spec_reaches_the_job_in_one_patch():
    world = with_job(activeDeadlineSeconds=50)
    del world.resource["spec"]["activeDeadlineSeconds"]
    world.change_spec(suspend=True)
    assert world.reconcile().write == PATCH_JOB
    assert (world.job["spec"]["suspend"], "activeDeadlineSeconds" in world.job["spec"]) == (True, False)
    assert world.reconcile(lagging=True).write is None


def test_warnings_are_read_only_after_a_while_and_then_ever_more_rarely():
    world, reads = with_job(), [READ_EVENTS, Request("GET", "limitranges")]
    world.warn(world.job, "FailedCreate", 'Error creating: pods "run-x7k2p" is forbidden: exceeded quota: gpus')
    assert world.reconcile() == ([], 3)
    world.wait(3)
    assert world.reconcile() == ([*reads, PATCH_STATUS], 3)
    assert (world.status.reason, world.status.message) == ("QuotaExceeded", "exceeded quota: gpus")
    world.wait(97)
    assert world.reconcile() == (reads, 25)
    world.wait(1000)
    assert world.reconcile() == (reads, 60)


def test_a_missed_start_deadline_names_the_warning_behind_it():
    world = with_job(startDeadlineSeconds=60)
    world.add_pod()
    world.warn(world.pod, "FailedMount", "no such ConfigMap")
    world.wait(60)
    assert world.reconcile().write == DELETE_JOB
    assert world.status.message == "the trainer did not start in 60 s. VolumeUnavailable: no such ConfigMap"


def test_a_time_to_live_runs_out_without_any_event():
    world = with_job(ttlSecondsAfterFinished=50)
    world.attempt()
    world.operator.work_until_idle()
    for seconds, job_remains in ((49, True), (1, False)):
        world.wait(seconds)
        world.operator.work_until_idle()
        assert (world.job is not None, world.status.phase) == (job_remains, "Succeeded")


def test_events_follow_the_status_write_and_are_posted_once():
    world = World()
    world.server.faults[PATCH_STATUS] = Fault(409, "Conflict")
    for _ in range(3):
        world.reconcile()
    world.operator.post_events()
    (event,) = world.server.objects["events"]
    assert (event["type"], event["reason"], event["involvedObject"]["uid"]) == ("Normal", "JobCreated", "1a2b3c4d-0")


def test_a_deleted_run_is_let_go_of_entirely():
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.reconcile()
    resource = world.resource
    world.pods.clear()
    world.server.commit()
    world.resource = None
    assert world.reconcile() == ([], None)
    assert (world.operator.reports.address, world.operator.cache.existing(PODS)) == (None, set())
    world.resource = resource
    world.operator.receive_events()
    assert world.operator.cache.observe(KEY).pods == []


def test_a_cache_that_lags_does_not_lead_the_status_back_to_an_older_pod():
    world = with_job()
    world.add_pod()
    world.start_trainer()
    world.reconcile()
    late = world.new_operator()
    late.receive_events()
    world.end_trainer(143, state="interrupted")
    world.end_pod()
    world.add_pod()
    world.reconcile()
    # Its watch on the resource has kept up, and its watch on the pods has not.
    late.informer.on_event(TRAININGS, world.resource, deleted=False)
    late.reconcile(KEY)
    assert (world.status.pod.uid, world.status.attempts) == ("pod-2", 2)
