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


@EITHER
@pytest.mark.parametrize("code", [0, 3])
def test_a_run_that_had_ended_stays_so_with_its_evidence_and_gets_no_job(with_status, code):
    world = with_job()
    world.attempt(code)
    before, failed = world.status, metrics.FAILED_RUNS.collect()
    world.restore(with_status=with_status)
    world.reconcile()
    new = {"resource_uid", "restore_time"}
    assert world.status.model_dump(exclude=new) == before.model_dump(exclude=new)
    assert (world.status.restore_time is not None, world.jobs_made) == (True, 1)
    assert metrics.FAILED_RUNS.collect() == failed
    assert [event.reason for event in events.transitions(Status(), world.status)] == ["Restored"]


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
    assert (world.status.phase, world.job and log_dir(world)) == (("Pending", place) if code else ("Succeeded", None))


@pytest.mark.parametrize("change", ["no annotation", "another spec", "a path outside the claim", "not JSON"])
def test_anything_but_a_true_copy_starts_afresh(change):
    world = with_job()
    world.attempt(143)
    place = log_dir(world)
    world.restore(with_status=False)
    annotations = world.resource["metadata"]["annotations"]
    record = json.loads(annotations[RECORD_ANNOTATION])
    record["status"]["output"]["path"] = "../elsewhere"
    if change == "another spec":
        world.resource["spec"]["seed"] = 2
    elif change == "no annotation":
        annotations.clear()
    else:
        annotations[RECORD_ANNOTATION] = "{" if change == "not JSON" else json.dumps(record)
    world.reconcile()
    assert (world.status.restore_time, world.status.output.path) == (None, "run-00000001")
    assert log_dir(world) != place
