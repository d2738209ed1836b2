"""The time for which a run holds a GPU, and the metrics about runs."""

import pytest

from mpstrain_operator.controller import metrics
from tests.operator.world import KEY, SETTINGS, World, with_job


def counted(counter, **labels):
    samples = [sample for family in counter.collect() for sample in family.samples if sample.name.endswith("_total")]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def gauges(world):
    families = metrics.ActiveRuns(world.operator.cache).collect()
    return {family.name.removeprefix("mpstrain_operator_run_"): family.samples for family in families}


@pytest.mark.parametrize("passes_between", [0, 1, 7])
def test_only_the_time_with_a_gpu_counts_however_often_operators_look(passes_between):
    world, before = with_job(), counted(metrics.GPU_SECONDS)
    other = world.new_operator()
    for code, seconds in ((1, 700), (0, 140)):
        world.wait(1000)
        world.add_pod()
        world.start_trainer()
        for _ in range(passes_between):
            world.wait(seconds / 7)
            world.reconcile()
            other.receive_events()
            other.reconcile(KEY)
        world.wait(seconds - passes_between * seconds / 7)
        world.end_trainer(code)
        world.end_pod()
    world.wait(500)
    world.reconcile()
    assert (world.status.usage.gpu_seconds, world.status.usage.held_since) == (840, None)
    assert counted(metrics.GPU_SECONDS) - before == 840


def test_a_run_on_the_cpu_has_no_usage():
    world = with_job(device="cpu")
    world.attempt()
    assert world.status.usage is None


def test_a_failure_is_counted_once_and_a_made_up_reason_makes_no_new_series():
    before = counted(metrics.FAILED_ATTEMPTS, reason="Other"), counted(metrics.FAILED_RUNS, reason="Other")
    world = with_job(backoffLimit=1)
    for _ in range(2):
        world.attempt(1, error={"reason": "MadeUp", "message": ""})
        world.reconcile()
    after = counted(metrics.FAILED_ATTEMPTS, reason="Other"), counted(metrics.FAILED_RUNS, reason="Other")
    assert (after[0] - before[0], after[1] - before[1]) == (2, 1)


def test_the_metrics_tell_mps_that_was_not_asked_for_from_mps_that_was_not_validated():
    def state(world):
        return gauges(world)["info"][0].labels["mps"]

    assert state(with_job(device="cpu")) == "not_requested"
    world = with_job()
    assert state(world) == "no_evidence"
    world.add_pod()
    world.start_trainer()
    world.reconcile(world.live_report())
    assert state(world) == "validated"
    assert gauges(world)["last_progress_timestamp_seconds"][0].value == world.status.last_progress_time.timestamp()
    world.end_trainer(1, error={"reason": "MpsLost", "message": ""})
    world.reconcile()
    assert state(world) == "not_validated"


def test_the_charts_time_limits_apply_where_a_run_sets_none():
    defaults = SETTINGS.run_defaults.model_copy(update={"start_deadline_seconds": 60, "ttl_seconds_after_finished": 0})
    settings = SETTINGS.model_copy(update={"run_defaults": defaults})
    late, patient = World(settings=settings), World(settings=settings, startDeadlineSeconds=600)
    for world in (late, patient):
        world.reconcile()
        world.wait(100)
        world.reconcile()
    assert (late.status.reason, patient.status.phase) == ("StartDeadlineExceeded", "Pending")
    patient.attempt()
    assert (patient.status.phase, patient.job) == ("Succeeded", None)
