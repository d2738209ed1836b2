"""Events, a user's own commands, and what a term can sense beyond the joints."""

import math

import numpy as np
import pytest
import torch
import warp

from mpstrain.api.errors import InputError
from mpstrain.config.task_options import Randomize
from mpstrain.robots import GO2_WALK, Change, Command, Event, Observed, Variable
from tests.robots.made_up import after, build
from tests.robots.test_built_in import on_warp

WEIGHT = 15.205 * 9.81
SIMULATORS = ["mujoco", pytest.param("mjwarp", marks=on_warp)]


def add_payload(models, kg):
    models["body_mass"][:, models.nominal.body("base_link").id] += kg * np.arange(models.count)


def weaken(models):
    models["actuator_forcerange"] *= models.random.uniform(0.5, 1, (models.count, 1, 1))
    models["dof_frictionloss"][:, 6:] = models.random.uniform(0, 0.2, (models.count, 1))
    for name in ("dof_armature", "dof_damping"):
        models[name] *= models.random.uniform(0.5, 2, (models.count, 1))


def each(world, *values):
    return world.constant(values).expand(len(world.action), -1)


def scatter(world):
    return Change(
        base_position=world.uniform(3) * world.constant([1, 1, 0]),
        joint_velocity=world.uniform(12),
        variables={"mark": world.uniform(1)},
    )


def gust(world):
    return Change(base_force=20 * world.uniform(3), base_angular_velocity=0.2 * world.uniform(3))


# This has every kind of term and of sense, for the tests of resuming and of the CUDA graph.
EVERYTHING = GO2_WALK.with_terms(
    Variable("mark", lambda world: world.state["mark"], 1),
    Event("payload", add_payload, "start", parameters={"kg": 0.5}),
    Event("weaken", weaken, "start"),
    Event("scatter", scatter, "reset"),
    Event("gust", gust, "interval", seconds=0.1),
    Command("crouch", lambda world: world.uniform(1), 1, seconds=(0.04, 0.1)),
    Observed("own", lambda world: torch.cat((world.state["crouch"], world.state["mark"]), dim=1)),
    Observed("torque", lambda world: world.joint_torque, scale=0.01, critic_only=True),
    Observed("force", lambda world: world.contact_force().flatten(1), scale=0.001, critic_only=True),
).with_keys({"env.terrain": "mixed", "env.terrain_curriculum": False, "env.observations.height_scan": 1})

SENSING = GO2_WALK.with_terms(
    Variable("forces", lambda world: world.contact_force().flatten(1), 12),
    Variable("others", lambda world: world.contact_force("base_link", "RL_foot").flatten(1), 6),
    Variable("torques", lambda world: world.joint_torque, 12),
)


@pytest.fixture(autouse=True)
def warp_on_the_cpu():
    warp.set_device("cpu")


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_the_ground_bears_each_worlds_payload_and_resists_a_force(simulator):
    pull = Event("pull", lambda world: Change(base_force=each(world, 10, 0, 60)), "reset")
    task = SENSING.with_terms(Event("payload", add_payload, "start", parameters={"kg": 1}), pull)
    made = build(task, simulator=simulator, terms={"payload": {"kg": 1.5}})
    after(made, 40)
    mean = torch.stack([after(made, 1).state["forces"].view(2, 4, 3).sum(dim=1) for _ in range(60)]).mean(dim=0)
    world = after(made, 1)
    forces = world.state["forces"].view(2, 4, 3)
    assert mean.numpy() == pytest.approx(np.array([[-10, 0, WEIGHT - 60 + 1.5 * 9.81 * n] for n in (0, 1)]), abs=2)
    assert torch.equal(world.state["others"], torch.cat((torch.zeros(2, 3), forces[:, 2]), dim=1))
    kp, kv = (torch.tensor(made.spec.deployment[name]) for name in ("kp", "kv"))
    assert torch.allclose(world.state["torques"], -kp * world.joint_offset - kv * world.joint_velocity, atol=0.1)
    assert world.state["torques"].abs().max() > 3


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_weak_motors_give_their_share_of_the_torque_and_of_its_limit(simulator):
    alone = Randomize(enabled=False).in_effect().model_dump() | {"strength": (0.5, 0.5)}
    made = build(SENSING, simulator=simulator, randomize=alone, terminations={"fallen": False}, action_scale=10)
    world = after(made, 40)
    kp, kv, limit = (torch.tensor(made.spec.deployment[name]) for name in ("kp", "kv", "torque_limit"))
    asked = -kp * world.joint_offset - kv * world.joint_velocity
    assert torch.allclose(world.state["torques"], asked / 2, atol=0.3)
    assert (after(made, 1, action=1.0).state["torques"].abs() / limit).max() == pytest.approx(0.5)


def test_a_reset_event_moves_only_the_worlds_that_start_and_its_key_turns_it_off():
    def tip(world):
        turn = each(world, math.cos(0.25), math.sin(0.25), 0, 0)
        return Change(
            base_position=each(world, 1, 2, 3),
            base_turn=turn,
            joint_position=each(world, *[0.5] * 12),
            base_velocity=each(world, 0, 0, 4),
        )

    task = GO2_WALK.with_terms(Event("tip", tip, "reset"))
    made, off = build(task), build(task, events={"tip": False})
    now, usual = (after(environment, 0) for environment in (made, off))
    assert torch.allclose(now.base_position - usual.base_position, torch.tensor([1.0, 2, 3]))
    assert torch.allclose(now.joint_position - usual.joint_position, torch.tensor(0.5))
    assert now.gravity[:, 2].tolist() == pytest.approx([-math.cos(0.5)] * 2)
    before = after(made, 3).base_position
    made.reset(torch.tensor([True, False]))
    assert after(made, 0).base_position[:, 2].tolist() == [now.base_position[0, 2], before[1, 2]]
    assert before[1, 2] > 3.45


def test_a_robot_that_a_reset_event_moves_starts_on_the_ground_there():
    task = GO2_WALK.with_terms(Event("move", lambda world: Change(base_position=each(world, 2.4, 0, 0)), "reset"))
    world = after(build(task, 8, terrain="stairs", terrain_curriculum=False), 0)
    assert world.base_height.tolist() == pytest.approx([0.333] * 8, abs=0.002)


def test_an_interval_event_comes_as_often_as_it_says():
    count = Event("count", lambda world: Change(variables={"n": world.state["n"] + 1}), "interval", seconds=0.2)
    counts = after(build(GO2_WALK.with_terms(Variable("n", lambda world: world.state["n"], 1), count), 64), 50).state[
        "n"
    ]
    assert counts.mean().item() == pytest.approx(5, abs=0.7)
    assert counts.std() > 1


def test_an_interval_event_adds_to_the_velocities():
    kick = Change(base_velocity=torch.tensor([[0, 0, 3.0]] * 2), base_angular_velocity=torch.tensor([[0, 0, 2.0]] * 2))
    world = after(build(GO2_WALK.with_terms(Event("kick", lambda world: kick, "interval", seconds=0.02))), 1)
    assert world.base_linear_velocity[:, 2].tolist() == pytest.approx([2.8] * 2, abs=0.1)
    assert world.base_angular_velocity[:, 2].tolist() == pytest.approx([2] * 2, abs=0.2)


@pytest.mark.parametrize(("name", "size"), [("goal", 2), ("command", 3)])
def test_a_users_command_is_drawn_at_a_reset_and_when_it_has_run_out(name, size):
    own = Command(name, lambda world: 7 + world.uniform(size), size, seconds=(0.1, 0.1))
    made = build(GO2_WALK.with_terms(own), commands={"seconds": [0.02, 0.02]})
    rows = torch.stack([after(made, min(step, 1)).state[name].clone() for step in range(12)])
    assert (rows > 6).all()
    assert (rows[1:] != rows[:-1]).any(dim=2).nonzero()[:, 0].tolist() == [4, 4, 9, 9]
    assert (build(GO2_WALK.with_terms(own), events={name: False}).state[name] < 2).all()


def rows(made, steps):
    found = []
    for action in 0.2 * torch.sin(torch.arange(steps * 24.0)).view(steps, 2, 12):
        step = made.step(action)
        found.append(torch.cat((step.observation.actor, step.observation.critic, step.reward[:, None]), dim=1))
        found.append(made.reset(ended := step.terminated | step.truncated).critic[ended])
    return torch.cat([row.flatten() for row in found])


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_every_kind_of_term_resumes_exactly(simulator):
    first, second = (build(EVERYTHING, simulator=simulator, randomize={}, episode_seconds=0.3) for _ in range(2))
    rows(first, 10)
    second.load_state_dict({name: tensor.clone() for name, tensor in first.state_dict().items()})
    assert torch.equal(rows(first, 25), rows(second, 25))


@on_warp
def test_both_simulators_agree_on_every_kind_of_term():
    host, device = (build(EVERYTHING, simulator=simulator) for simulator in ("mujoco", "mjwarp"))
    # A foot that only grazes the ground may count as down in one of them, which moves its flag and the reward.
    assert ((rows(host, 6) - rows(device, 6)).abs() > 0.005).sum() <= 8


def changing(when, seconds=None, **parts):
    return Event(
        "a", lambda world: Change(**{name: make(world) for name, make in parts.items()}), when, seconds=seconds
    )


MISTAKES = {
    "cannot come at 'interval' with seconds=None": changing("interval"),
    "cannot come at 'startup'": changing("startup"),
    "cannot come at 'reset' with seconds=2": changing("reset", 2),
    "gave None. It must give a Change": Event("a", lambda world: None, "reset"),
    r"gave base_velocity as \(2, 2\). Give a tensor \(2, 3\)": changing("reset", base_velocity=lambda w: w.uniform(2)),
    "changes base_position, which only a reset can": changing("interval", 1, base_position=lambda w: w.uniform(3)),
    "sets age, which is no Variable": changing("reset", variables=lambda w: {"age": w.uniform(1)}),
    "reads a body, a contact or a torque": changing("reset", joint_velocity=lambda w: w.joint_torque),
    "'geom_size' cannot differ between environments": Event("a", lambda models: models["geom_size"], "start"),
    "edits the Models in place": Event("a", lambda models: models["body_mass"] * 2, "start"),
    "put NaN or infinity into body_mass": Event("a", lambda models: models["body_mass"].fill(math.nan), "start"),
    r"must give a tensor \(2, 2\)": Command("a", lambda world: world.uniform(1), 2),
    "its size must be 3": Command("command", lambda world: world.uniform(1), 1),
    r"has seconds=2. Give \(low, high\)": Command("a", lambda world: world.uniform(1), 1, seconds=2),
    "has no body paw": Observed("a", lambda world: world.contact_force("paw").flatten(1)),
}


@pytest.mark.parametrize("said", MISTAKES)
def test_a_mistake_is_refused_before_training(said):
    with pytest.raises(InputError, match=said):
        build(GO2_WALK.with_terms(MISTAKES[said]))
