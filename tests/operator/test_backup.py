"""A run that is restored from a backup, under a new UID, with or without its status."""

import json

import pytest

from mpstrain.api.spec import RECORD_ANNOTATION
from mpstrain.api.status import Status
from mpstrain_operator.controller import events, metrics
from tests.operator.world import with_job

EITHER = pytest.mark.parametrize("with_status", [False, True])


def log_dir(world):
    return next(word for word in world.job["spec"]["template"]["spec"]["containers"][0]["args"] if "log_dir" in word)


def container(world):
    (found,) = world.job["spec"]["template"]["spec"]["containers"]
    return found


def restored_success(with_status=False, **spec):
    """Returns the world after the restore, and the status from before it."""
    world = with_job(**spec)
    world.attempt()
    before = world.status
    world.wait(100)
    world.restore(with_status=with_status)
    world.operator.work_until_idle()
    return world, before


@EITHER
def test_a_run_that_had_failed_stays_so_and_gets_no_job_and_no_proof(with_status):
    world = with_job(backoffLimit=0)
    world.attempt(1, state="failed", error={"reason": "NonFinite", "message": "a NaN"})
    assert world.condition("MpsValidated")[0] == "True"
    before, failed = world.status, metrics.FAILED_RUNS.collect()
    world.restore(with_status=with_status)
    world.reconcile()
    assert (world.status.phase, world.status.reason, world.status.output) == ("Failed", "NonFinite", before.output)
    assert (world.condition("MpsValidated"), world.status.evidence) == (("Unknown", "Restored"), None)
    assert (world.status.restore_time is not None, world.jobs_made, world.status.usage) == (True, 1, None)
    assert metrics.FAILED_RUNS.collect() == failed
    assert [event.reason for event in events.transitions(Status(), world.status)] == ["Restored"]


@EITHER
def test_a_success_is_believed_only_from_the_claim_which_is_read_with_no_gpu_and_none_of_the_users_code(with_status):
    world, before = restored_success(with_status, pod={"image": "own", "env": [{"name": "A", "value": "b"}]})
    assert (world.status.phase, world.condition("MpsValidated")[0], world.status.evidence) == (
        "Pending",
        "Unknown",
        None,
    )
    reader = container(world)
    assert (reader["image"], reader["args"][-1], len(reader["env"])) == ("mps-image", "--recall", 2)
    assert not any(word in json.dumps(world.job["spec"]) for word in ("resourceClaims", "nvidia.com"))
    world.attempt(progress={"iteration": 7})
    assert (world.status.phase, world.condition("MpsValidated")[0]) == ("Succeeded", "True")
    assert (world.status.progress.iteration, world.status.usage) == (7, None)
    assert (world.status.completion_time, world.status.output) == (before.completion_time, before.output)


def test_a_success_whose_claim_is_missing_waits_and_is_not_trained_after_a_second_restore_either():
    world, _ = restored_success()
    world.claim = None
    world.restore(with_status=False)
    world.reconcile()
    world.reconcile()
    assert (world.status.phase, world.status.reason, container(world)["args"][-1]) == (
        "Pending",
        "ClaimLost",
        "--recall",
    )


@pytest.mark.parametrize(
    ("code", "report", "reason"),
    [
        (2, {"error": {"reason": "ResultsLost", "message": "empty"}, "cuda_process_sharing": None}, "ResultsLost"),
        (0, {"cuda_process_sharing": None}, "EvidenceLost"),
    ],
)
def test_a_success_that_the_claim_does_not_bear_out_fails(code, report, reason):
    world, _ = restored_success()
    world.attempt(code, **report)
    assert (world.status.phase, world.status.reason, world.condition("MpsValidated")[0]) == (
        "Failed",
        reason,
        "Unknown",
    )


def test_a_restored_probe_proves_mps_again():
    world, _ = restored_success(probeOnly=True)
    assert (world.status.phase, container(world)["args"]) == ("Pending", ["probe", "--json"])


@EITHER
def test_an_unfinished_run_goes_on_in_its_directory_and_must_prove_mps_again(with_status):
    world = with_job()
    world.attempt(143, state="interrupted")
    place = log_dir(world)
    world.restore(with_status=with_status)
    world.reconcile()
    assert (log_dir(world), world.server.created["persistentvolumeclaims"]) == (place, 1)
    assert (world.condition("MpsValidated")[0], world.status.output.last_checkpoint is not None) == ("Unknown", True)
    world.attempt()
    assert (world.status.phase, world.status.attempts) == ("Succeeded", 2)


@pytest.mark.parametrize(("seconds_later", "jobs_made"), [(1, 2), (0, 1)])
def test_a_job_that_the_garbage_collector_has_missed_is_replaced_only_if_it_is_surely_the_older(
    seconds_later, jobs_made
):
    world = with_job()
    left_over = world.job
    world.wait(seconds_later)
    world.restore(with_status=False)
    world.job = left_over
    world.operator.work_until_idle()
    assert (world.jobs_made, world.job["metadata"]["uid"] == left_over["metadata"]["uid"]) == (
        jobs_made,
        jobs_made == 1,
    )


@pytest.mark.parametrize("code", [0, 143])
def test_a_status_that_comes_late_removes_a_job_that_was_made_for_a_fresh_start(code):
    world = with_job()
    world.attempt(code)
    place = log_dir(world)
    del world.resource["metadata"]["annotations"]
    status = world.restore(with_status=False)
    world.reconcile()
    world.resource["status"] = status
    world.operator.work_until_idle()
    assert (world.status.phase, log_dir(world), "--recall" in container(world)["args"]) == ("Pending", place, not code)


@pytest.mark.parametrize("change", ["no annotation", "another spec", "../elsewhere", "other-1a2b3c4d", "not JSON"])
def test_anything_but_a_true_copy_starts_afresh(change):
    world = with_job()
    world.attempt(143)
    place = log_dir(world)
    world.restore(with_status=False)
    annotations = world.resource["metadata"]["annotations"]
    record = json.loads(annotations[RECORD_ANNOTATION])
    record["status"]["output"]["path"] = change
    if change == "another spec":
        world.resource["spec"]["seed"] = 2
    elif change == "no annotation":
        annotations.clear()
    else:
        annotations[RECORD_ANNOTATION] = "{" if change == "not JSON" else json.dumps(record)
    world.reconcile()
    assert (world.status.restore_time, world.status.output.path) == (None, "run-00000001")
    assert log_dir(world) != place
