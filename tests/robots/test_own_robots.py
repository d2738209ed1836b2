"""The examples of docs/robots.md, and the mistakes that people make in their own."""

import ast
import json
import runpy
import shutil
from dataclasses import replace

import pytest
import torch

from mpstrain import robots
from mpstrain.api.errors import InputError
from mpstrain.env import Context
from mpstrain.robots import (
    G1_WALK,
    GO1,
    GO1_WALK,
    Measure,
    Observed,
    Reward,
    Termination,
    Variable,
    scaling,
    velocity_task,
)
from mpstrain.robots.task import own_defaults
from mpstrain.run import scalars
from tests.programs import mpstrain, summary, training
from tests.robots.placed import UNVARIED
from tests.testbed.cache import REPOSITORY

EXAMPLES = REPOSITORY / "docs/examples/robots"


def build(task, worlds=2, **options):
    made = task(Context(num_envs=worlds, seed=0, device=torch.device("cpu"), simulator="mujoco"), **options)
    made.reset(torch.ones(worlds, dtype=torch.bool))
    return made


def settings(task, *keys, cwd=EXAMPLES):
    lines = mpstrain("train", f"--task={task}", "--dry-run", *keys, cwd=cwd).stdout.splitlines()
    return dict(line.partition("  #")[0].strip().split("=", 1) for line in lines)


@pytest.mark.parametrize(("name", "most_lines"), [("calm_knees.py", 10), ("beetle.py", 40), ("windy.py", 25)])
def test_an_example_is_short_uses_no_private_name_and_stands_in_the_manual(name, most_lines):
    text = (EXAMPLES / name).read_text()
    assert len(text.splitlines()) <= most_lines
    assert text in (REPOSITORY / "docs/robots.md").read_text()
    for node in ast.walk(ast.parse(text)):
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mpstrain"):
            assert node.module == "mpstrain.robots"
            assert {alias.name for alias in node.names} <= set(robots.__all__)


def test_a_derived_task_has_its_parents_algorithm_recipe_simulator_and_keys():
    own = {"task": "calm_knees:task", "env.rewards.knee_speed": "-0.005"}
    assert settings("calm_knees:task") == settings("g1_walk_flat") | own


def test_a_derived_task_that_has_no_mirror_trains_without_one(tmp_path):
    (tmp_path / "own.py").write_text(
        "from mpstrain.robots import *\ntask = GO1_WALK.with_terms(Observed('x', lambda world: world.base_position))"
    )
    assert settings("go1_walk_flat")["algo.use_symmetry"] == "true"
    assert settings("own:task", cwd=tmp_path)["algo.use_symmetry"] == "false"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["calm_knees:task", "beetle:task"])
def test_an_example_trains_resumes_exactly_plays_and_runs_under_sim2sim(tmp_path, task):
    shutil.copytree(EXAMPLES, project := tmp_path / "project")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    keys = {"env.randomize.mass": "[0.8,1.2]", "env.episode_seconds": 0.2, "env.history": 2}
    # A falling learning rate would follow algo.max_iterations, by which this test stops a run.
    keys["algo.algo_params.final_rate_share"] = 1
    finished = {"training.no_play": None, "training.export_onnx": None}
    mpstrain(*training(whole, keys | finished, task, "fastsac"), cwd=project)
    mpstrain(*training(resumed, keys | {"algo.max_iterations": 12}, task, "fastsac"), cwd=project)
    mpstrain("train", "--resume", resumed, "algo.max_iterations=25", cwd=tmp_path)
    assert summary(resumed)["policy_sha256"] == summary(whole)["policy_sha256"]
    assert json.loads((whole / "run_config.json").read_text())["simulator"] == "mujoco"
    assert summary(whole)["task_measures"].keys() == {
        "velocity_error",
        "yaw_rate_error",
        "slip",
        "stray_contact",
        "falls",
    }
    logged = {tag for point in scalars.read_points(whole).values() for tag in point}
    assert logged >= {"task/velocity_error", "task/yaw_rate_error", "task/falls"}

    played = json.loads(mpstrain("play", whole, "--command=0,0,9", "--json", cwd=tmp_path).stdout)
    assert played["task/yaw_rate_error"] > 1 > 5 * played["task/velocity_error"]
    (trial,) = json.loads(mpstrain("sim2sim", whole, "--command=-0.3,0,0", "--seconds=0.1", "--json").stdout)
    assert trial["command"] == [-0.3, 0, 0]


def test_each_kind_of_term_takes_part_with_its_keys():
    task = GO1_WALK.without("gravity", "sway").with_terms(
        Variable("steps", lambda world, by: world.state["steps"] + by, 1, parameters={"by": 1}),
        Observed("steps_seen", lambda world: world.state["steps"], scale=10, mirror="same"),
        Observed("feet", lambda world: world.foot_position[:, 0], critic_only=True),
        Reward("alive", lambda world: world.foot_contacts.sum(dim=1), weight=-50),
        Termination("late", lambda world: world.state["steps"][:, 0] >= 6),
        Reward("failure", lambda world: world.terminated.float(), weight=-100),
        Measure("ended", lambda world: world.terminated),
    )
    made = build(
        task.with_keys({"env.terms.steps.by": 2, "env.history": 1} | UNVARIED), observations={"steps_seen": 100}
    )
    steps = [made.step(torch.zeros(2, 12)) for _ in range(3)]
    assert (made.spec.obs_dim, made.spec.symmetry, steps[-1].observation.actor[0, -1]) == (47 - 3 + 1, None, 600)
    assert [step.metrics["task/ended"].tolist() for step in steps] == [[0, 0], [0, 0], [1, 1]]
    assert [step.metrics["reward/failure"].tolist() for step in steps] == [[0, 0], [0, 0], [-2, -2]]
    assert steps[-1].metrics["reward/alive"].tolist() == [-4, -4]
    assert "reward/sway" not in steps[-1].metrics
    start = made.reset(torch.ones(2, dtype=torch.bool))
    assert start.actor[0, -1] == 0
    assert torch.allclose(start.critic[:, -3:], made.step(torch.zeros(2, 12)).observation.critic[:, -3:], atol=0.01)


def speeds(world):
    return world.joint_velocity


def with_reward(rows):
    return GO1_WALK.with_terms(Reward("a", lambda world: rows(world).sum(dim=1), 1))


MISTAKES = {
    r"gave torch.float32 \(2, 12\) for 2 environments.*sum\(dim=1\)": lambda: GO1_WALK.with_terms(
        Reward("a", speeds, 1)
    ),
    r"gave None .* must give a tensor \(2, size\)": lambda: GO1_WALK.with_terms(Observed("a", lambda world: None)),
    "must give a bool tensor": lambda: GO1_WALK.with_terms(Termination("a", lambda world: world.base_height)),
    r"must give a tensor \(2, 3\)": lambda: GO1_WALK.with_terms(Variable("a", speeds, 3)),
    "own state under the name command": lambda: GO1_WALK.with_terms(Variable("command", speeds, 12)),
    "(?s)the term a raised.*no attribute 'qpos'": lambda: GO1_WALK.with_terms(Reward("a", lambda w: w.qpos, 1)),
    "no joint matches 'knee'.*FR_calf_joint": lambda: GO1_WALK.with_terms(Reward("a", lambda w: w.joints("knee"), 1)),
    "has no body head": lambda: GO1_WALK.with_terms(Reward("a", lambda w: w.body_position("head"), 1)),
    "mirror 'vector' does not fit": lambda: GO1_WALK.with_terms(Observed("a", speeds, mirror="vector")),
    "the term a changes the world's joint_offset in place": lambda: with_reward(lambda w: w.joint_offset.abs_()),
    "changes the world's joint_velocity": lambda: with_reward(lambda w: w.joint_velocity.mul_(2)),
    "changes the world's command": lambda: with_reward(lambda w: w.command.clamp_(min=0)),
    "changes the world's standing_pose": lambda: with_reward(lambda w: w.standing_pose.zero_() + w.action),
    "changes the world's .*constant": lambda: with_reward(lambda w: w.constant([1]).add_(1) + w.action),
    "changes the world's action": lambda: with_reward(lambda w: setattr(w, "action", w.action * 2) or w.action),
    "give env.terms.foot_height.width different defaults": lambda: GO1_WALK.with_terms(
        Measure("foot_height", speeds, parameters={"width": 1})
    ),
    "is not a term": lambda: GO1_WALK.with_terms(speeds),
    "'knee speed' cannot be part of a key": lambda: GO1_WALK.with_terms(Reward("knee speed", speeds, 1)),
    "has no term swa. It has": lambda: GO1_WALK.without("swa"),
    "Did you mean env.rewards.alive": lambda: G1_WALK.with_keys({"env.rewards.alve": 1}),
    "no motor for the joint FR_thigh_joint": lambda: velocity_task(replace(GO1, motors={"hip": GO1.motors["hip"]})),
    "no site or body paw. In `feet`": lambda: velocity_task(replace(GO1, feet=["paw"])),
    "FR_hip_joint does not mirror FL_hip_joint": lambda: velocity_task(
        replace(GO1, standing_pose={"hip": 0.1, "calf": -1})
    ),
    "pair up none": lambda: velocity_task(replace(GO1, mirror=("left", "right"))),
    "env.gait.offsets has 2 numbers": lambda: GO1_WALK.with_keys({"env.gait.offsets": [0, 0.5]}),
}


@pytest.mark.parametrize("said", MISTAKES)
def test_a_mistake_is_refused_before_training_with_what_was_found(said):
    with pytest.raises(InputError, match=said):
        build(MISTAKES[said]())


def test_a_term_that_replaces_another_brings_its_own_weight():
    assert build(G1_WALK.with_terms(Reward("alive", lambda world: world.base_height * 0 + 1, 50))).step(
        torch.zeros(2, 29)
    ).metrics["reward/alive"].tolist() == [1, 1]


def test_a_term_leaves_the_keys_of_another_kind_of_term_with_its_name_alone():
    measured = GO1_WALK.with_terms(Measure("foot_height", lambda world: world.base_height))
    assert own_defaults(measured) == own_defaults(GO1_WALK)
    assert own_defaults(measured)["env.terms.foot_height.swing_height"] == 0.1


def test_a_variable_may_compute_its_own_row_in_place():
    made = build(GO1_WALK.with_terms(Variable("count", lambda world: world.state["count"].add_(1), 1)))
    made.step(torch.zeros(2, 12))
    assert made.state["count"].tolist() == [[1], [1]]


def test_a_robots_score_is_made_of_the_measures_that_it_still_has():
    assert build(GO1_WALK).spec.score == {"velocity_error": -1, "yaw_rate_error": -0.5, "falls": -1}
    assert build(GO1_WALK.without("falls")).spec.score.keys() == {"velocity_error", "yaw_rate_error"}


def test_the_example_with_events_and_a_command_builds_with_its_mirror():
    made = build(runpy.run_path(EXAMPLES / "windy.py")["task"])
    assert made.spec.symmetry
    assert made.step(torch.zeros(2, 12)).metrics["reward/torque"].max() < 0


@pytest.mark.parametrize("robot", [robots.G1, robots.GO2], ids=["two feet", "four feet"])
def test_a_users_robot_trains_on_more_slippery_floors_and_harder_pushes_than_the_gates(robot):
    options = build(velocity_task(robot)).options
    assert options.randomize.friction[0] < 0.4
    assert options.randomize.push_speed > 0.5
    assert options.observations.grip_and_strength


def test_a_robot_with_two_feet_gets_the_terms_and_about_the_values_of_the_g1():
    task = velocity_task(robots.G1)
    made, theirs = build(task, randomize={"enabled": False}), build(G1_WALK)
    assert task.like == "g1_walk_flat"
    assert made.spec.action_high == [
        0 if "waist" in name else limit for name, limit in zip(robots.G1.joints, theirs.spec.action_high, strict=True)
    ]
    assert (made.options.gait.hz, made.options.terms.close_feet.gap) == pytest.approx((1.75, 0.165), abs=0.015)
    assert made.options.terms.foot_height.swing_height == 0.095
    sliding = build(task, self_friction=False)
    shins = [each.robot_model.model.geom("left_shin_collision").condim for each in (made, theirs, sliding)]
    assert shins == [3, 3, 1]
    qpos = made.simulator.state().qpos
    qpos[:, 7:] = torch.tensor(made.robot_model.standing_pose)
    qpos[1, 7 + robots.G1.joints.index("left_hip_roll_joint")] += 0.2
    world = made._look(made.simulator.place(torch.ones(2, dtype=torch.bool), qpos, torch.zeros(2, 35)))
    assert scaling.leg_twist(world).tolist() == pytest.approx([0, 0.04])
    made.step(torch.zeros(2, 29))
    assert scaling.sole_tilt(made._look(made.simulator.state())).tolist() == pytest.approx([0, 0.033], abs=0.012)


def test_a_users_robot_with_two_feet_pays_for_leaning_a_knee_on_its_stop():
    made = build(velocity_task(robots.G1), randomize={"enabled": False})
    qpos = made.simulator.state().qpos
    qpos[:, 2], qpos[:, 7:] = 2, torch.tensor(made.robot_model.standing_pose)
    knee = robots.G1.joints.index("left_knee_joint")
    qpos[1, 7 + knee] = made.robot_model.model.joint("left_knee_joint").range[0]
    made.simulator.place(torch.ones(2, dtype=torch.bool), qpos, torch.zeros(2, 35))
    paid = made.step(torch.zeros(2, 29)).metrics["reward/joint_limits"]
    assert paid[0] == 0 > paid[1]
