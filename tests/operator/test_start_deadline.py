"""A run that cannot start ends, and one that only waits its turn does not."""

import pytest

from tests.operator.world import DELETE_JOB, with_job

QUEUED = {"kueue.x-k8s.io/queue-name": "q"}


def admit(world):
    world.job["spec"]["suspend"], world.job["status"]["startTime"] = False, world.stamp()
    world.reconcile()


def requeue(world):
    world.job["spec"]["suspend"] = True
    del world.job["status"]["startTime"]
    world.reconcile()
    world.pods.clear()
    world.reconcile()
    world.wait(10_000)


def ends_after(world, seconds):
    world.wait(seconds - 2)
    assert 0 < world.reconcile().requeue_after <= 2
    assert not world.status.final
    world.wait(2)
    return (world.reconcile().write, world.status.reason) == (DELETE_JOB, "StartDeadlineExceeded")


def test_queue_time_is_free_and_admitted_waiting_adds_up():
    world = with_job(QUEUED, startDeadlineSeconds=4000)
    for _ in range(2):
        admit(world)
        world.wait(1800)
        requeue(world)
    admit(world)
    assert ends_after(world, 400)


def test_by_default_a_run_may_wait_for_a_gpu_for_ever_but_hold_one_for_an_hour_in_all():
    world = with_job(QUEUED)
    admit(world)
    world.wait(10**6)
    for _ in range(2):
        world.add_pod()
        world.wait(1500)
        requeue(world)
        admit(world)
    world.add_pod()
    assert ends_after(world, 600)


@pytest.mark.parametrize(("spec", "seconds"), [({}, 3600), ({"startDeadlineSeconds": 5000}, 5000)])
def test_a_later_pod_that_cannot_start_gives_its_gpu_back_too(spec, seconds):
    world = with_job(**spec)
    world.add_pod()
    world.start_trainer()
    world.wait(10_000)
    world.end_trainer(143, state="interrupted")
    world.end_pod()
    world.reconcile()
    world.add_pod()
    assert ends_after(world, seconds)


def test_a_run_on_the_cpu_has_no_default_deadline():
    world = with_job(device="cpu")
    world.add_pod()
    world.wait(10**6)
    world.reconcile()
    assert world.status.phase == "Pending"
