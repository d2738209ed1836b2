"""The status says what the trainer knows, and what a new pod has lost."""

import pytest

from mpstrain_operator.controller import events
from tests.operator.world import with_job


def running(world, iteration, **changes):
    before = world.status
    world.reconcile(world.live_report(progress={"iteration": iteration}, **changes))
    return [
        (event.reason, event.message) for event in events.transitions(before, world.status) if event.type == "Warning"
    ]


def new_pod(world):
    world.add_pod()
    world.start_trainer()


@pytest.mark.parametrize(("spec", "prefix"), [({}, ""), ({"members": [{"name": "a"}]}, "member a: ")])
def test_each_warning_of_the_trainers_is_in_the_status_and_is_one_event(spec, prefix):
    world = with_job(**spec)
    new_pod(world)
    assert running(world, 1, warnings=["a NaN"]) == [("TrainerWarned", f"{prefix}a NaN")]
    assert running(world, 2, warnings=["a NaN", "no room"]) == [("TrainerWarned", f"{prefix}no room")]
    assert running(world, 3) == []
    assert world.status.warnings == [f"{prefix}a NaN", f"{prefix}no room"]


def test_a_finished_run_shows_its_tasks_measures():
    world = with_job()
    world.attempt(measures={"falls": 0.25})
    assert world.status.measures == {"falls": 0.25}


@pytest.mark.parametrize(
    ("spec", "checkpoint", "began", "why"),
    [
        ({"storage": {"ephemeral": True}}, "checkpoints/iteration-000000005", 0, "storage is ephemeral"),
        ({}, None, 0, "before its first checkpoint"),
        ({"members": [{"name": "a"}]}, None, 0, "member a had reached iteration 5"),
        ({}, "checkpoints/iteration-000000005", 5, None),
    ],
)
def test_a_restart_from_zero_is_always_lost_progress(spec, checkpoint, began, why):
    world = with_job(**spec)
    new_pod(world)
    assert running(world, 5, first_iteration=0, last_checkpoint=checkpoint) == []
    world.end_trainer(
        143, state="interrupted", progress={"iteration": 5}, first_iteration=0, last_checkpoint=checkpoint
    )
    world.end_pod()
    world.reconcile()
    new_pod(world)
    found = running(world, began + 1, first_iteration=began, last_checkpoint=checkpoint if began else None)
    assert [(reason, why in message) for reason, message in found] == ([("ProgressLost", True)] if why else [])
