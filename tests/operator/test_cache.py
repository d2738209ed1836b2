"""The cache, and the informer that feeds it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.api.spec import RUN_LABEL
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.informer import WatchStalled
from mpstrain_operator.objects import GONE, JOBS, PODS, TRAININGS
from tests.operator.api_stand_in import Fault, Request
from tests.operator.world import KEY, with_job


def item(uid, version, **fields):
    metadata = KEY._asdict() | {"uid": uid, "resourceVersion": str(version), "labels": {RUN_LABEL: KEY.name}}
    return {"metadata": metadata, "spec": {"template": {"spec": {}}}} | fields


@pytest.fixture
def cache():
    cache = Cache()
    cache.put(TRAININGS, item("resource", 1))
    return cache


@given(st.lists(st.integers(1, 120), min_size=1))
def test_the_newest_version_wins_in_any_order_and_only_it_is_news(versions):
    cache = Cache()
    news = [cache.put(TRAININGS, item("resource", version)) for version in versions]
    assert news == [version > max(versions[:index], default=0) for index, version in enumerate(versions)]
    assert cache.observe(KEY).resource["metadata"]["resourceVersion"] == str(max(versions))


def test_a_late_deletion_of_an_old_job_spares_the_new_one_of_its_name(cache):
    cache.put(JOBS, item("new", 9))
    cache.put(JOBS, item("old", 2))
    assert cache.observe(KEY).job["metadata"]["uid"] == "new"
    assert cache.put(JOBS, item("old", 3), gone=True)
    assert cache.existing(JOBS) == {(KEY, "new")}


def test_a_deleted_pod_stays_until_a_pass_that_saw_it_deleted_lets_it_go(cache):
    cache.put(PODS, item("pod", 2))
    seen_alive = cache.observe(KEY).pods
    assert cache.put(PODS, item("pod", 3, status={"phase": "Failed"}), gone=True)
    assert not cache.put(PODS, item("pod", 3))
    cache.drop_gone_pods(KEY, seen_alive)
    (pod,) = cache.observe(KEY).pods
    assert (pod[GONE], pod["status"], cache.existing(PODS)) == (True, {"phase": "Failed"}, set())
    cache.drop_gone_pods(KEY, [pod])
    assert cache.observe(KEY).pods == []


def test_a_deleted_pod_of_no_known_run_is_not_kept():
    cache = Cache()
    cache.put(PODS, item("pod", 2), gone=True)
    assert cache.observe(KEY) is None
    cache.put(TRAININGS, item("resource", 3))
    assert cache.observe(KEY).pods == []


def test_it_keeps_only_what_a_plan_reads_and_hands_out_copies(cache):
    job = item("job", 2, spec={"suspend": True, "template": {"spec": {"containers": [{"name": "a", "args": ["b"]}]}}})
    job["metadata"]["managedFields"] = [{}]
    cache.put(JOBS, job)
    cache.observe(KEY).job["spec"]["suspend"] = False
    containers = {"initContainers": [], "containers": [{"name": "a", "resources": {}}]}
    assert cache.observe(KEY).job["spec"] == {"suspend": True, "template": {"spec": containers}}
    assert "managedFields" not in cache.observe(KEY).job["metadata"]


def test_each_run_is_counted_under_its_latest_phase(cache):
    cache.put(TRAININGS, item("resource", 2, status={"phase": "Running"}))
    assert cache.count_phases() == {"Running": 1}


def test_a_list_makes_up_for_lost_events_on_every_page():
    world = with_job()
    for _ in range(5):
        world.add_pod()
    world.operator.work_until_idle()
    world.job = None
    world.operator.lose_events()
    assert len(world.operator.queue) == 0
    assert world.operator.relist()
    assert len(world.operator.cache.existing(PODS)) == 5
    world.operator.work_until_idle()
    assert world.status.reason == "JobDeleted"


def test_a_list_with_no_news_queues_nothing():
    world = with_job()
    world.operator.work_until_idle()
    assert world.operator.relist()
    assert (len(world.operator.queue), world.operator.informer.healthy) == (0, True)


def test_a_watch_that_falls_behind_is_first_unhealthy_and_then_fatal():
    world = with_job()
    operator = world.operator
    operator.receive_events()
    assert not operator.informer.healthy
    world.change_spec(suspend=True)
    assert [operator.relist() and operator.informer.healthy for _ in range(2)] == [True, False]
    with pytest.raises(WatchStalled, match="cudampstrainings"):
        operator.relist()


def test_a_list_that_fails_removes_nothing_and_blames_no_watch():
    world = with_job()
    world.change_spec(suspend=True)
    for _ in range(3):
        assert world.operator.relist()
        world.server.faults[Request("GET", "jobs")] = Fault()
        assert not world.operator.relist()
    assert world.operator.cache.observe(KEY).job is not None
