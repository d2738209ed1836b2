"""An operator that serves named namespaces, of which one is deleted or takes its rights away."""

from tests.operator.api_stand_in import Fault, Request
from tests.operator.world import KEY, SETTINGS, World

LIST_RUNS = Request("GET", "cudampstrainings")


def serving(*namespaces):
    return World(settings=SETTINGS.model_copy(update={"namespaces": list(namespaces)}))


def test_a_namespace_that_refuses_leaves_the_others_served():
    world = serving("gone", "lab")
    world.server.faults[LIST_RUNS] = Fault(403, "Forbidden")
    assert world.operator.relist()
    world.operator.work_until_idle()
    assert (world.jobs_made, world.operator.informer.healthy, world.operator.informer.refused) == (1, True, {"gone"})


def test_its_runs_are_left_as_they_are_and_go_on_once_it_answers_again():
    world = serving("lab", "other")
    world.operator.work_until_idle()
    before = world.status
    world.server.faults[LIST_RUNS] = Fault(403, "Forbidden")
    assert (world.operator.relist(), world.operator.cache.observe(KEY)) == (True, None)
    world.operator.work_until_idle()
    assert (world.status, world.operator.relist(), world.operator.informer.refused) == (before, True, set())
    world.attempt()
    assert (world.status.phase, world.jobs_made) == ("Succeeded", 1)


def test_an_operator_that_may_list_nowhere_is_not_ready():
    world = serving("lab")
    world.server.faults[LIST_RUNS] = Fault(403, "Forbidden")
    assert (world.operator.relist(), world.operator.informer.healthy) == (False, False)
