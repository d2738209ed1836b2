"""Builds a robot's task as training would, and says what was understood of it."""

import contextlib
import pkgutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import image

from mpstrain.config import keys
from mpstrain.config.keys import invalid
from mpstrain.config.registry import find_task
from mpstrain.config.resolve import for_the_terrain, refuse_keys_with_no_effect
from mpstrain.env import Context, Step
from mpstrain.results import video
from mpstrain.results.evaluate import ActionScale, MetricWindow
from mpstrain.robots import stance
from mpstrain.robots.camera import Camera
from mpstrain.robots.environment import RobotEnvironment
from mpstrain.robots.robot import CONTROL_HZ, Robot
from mpstrain.robots.task import Task
from mpstrain.tasks.loader import LoadedTask

_WORLDS, _STEPS = 16, 2 * CONTROL_HZ
# The camera looks from behind, from the right, and from ahead on the left.
_AZIMUTHS = (0, 90, 215)
_SCALED_KEYS = ("env.commands.v", "env.gait.hz", "env.terms.foot_height.swing", "env.terms.fallen.height")


@contextlib.contextmanager
def built(task: str, overrides: Mapping[str, object]) -> Iterator[RobotEnvironment]:
    """Raises InputError for a robot that cannot be right."""
    if other := [key for key in overrides if not key.startswith("env.")]:
        raise invalid(f"{other[0]} has no effect here. Only env.* keys can be changed.")
    loaded = _load(task)[0]
    facts, _ = for_the_terrain(loaded.facts, find_task(loaded.facts.like or task), {}, overrides)
    options = facts.defaults_for(overrides, {}) | dict(overrides)
    refuse_keys_with_no_effect(overrides, options, "mujoco")
    torch.set_num_threads(1)
    context = Context(num_envs=_WORLDS, seed=0, device=torch.device("cpu"), simulator="mujoco")
    with contextlib.closing(loaded.build(options, context)) as environment:
        assert isinstance(environment, RobotEnvironment)
        yield environment


def robot_of(task: str) -> Robot:
    return _load(task)[1].robot


def _load(name: str) -> tuple[LoadedTask, Task]:
    loaded, entry = LoadedTask(name), find_task(name)
    if not isinstance(task := pkgutil.resolve_name(name if entry.needs_own_code else entry.factory), Task):
        raise invalid(f"{name} is no task of mpstrain.robots, so it has no robot to look at. Name one that is.")
    return loaded, task


def describe(environment: RobotEnvironment, film: Path | None) -> dict[str, Any]:
    """`film` gets the first environment under the random policy."""
    robot_model, rest, spec = environment.robot_model, environment.rest, environment.spec
    if rest is None:
        raise invalid("env.check_robot is false, so there is nothing to say. Remove it.")
    model, names, mirror = robot_model.flat, robot_model.joints, robot_model.joint_mirror
    facts = {
        "robot": robot_model.robot.name,
        "mass_kg": float(model.body_subtreemass[robot_model.base]),
        "height_m": robot_model.height,
        "height_at_rest_m": float(rest.height),
        "forward": stance.axis_name(robot_model.axes[0]).strip('"'),
        "passive_joints": robot_model.sorted_joints.passive,
        "welded_joints": list(robot_model.sorted_joints.welded),
        **{
            key: value
            for key, value in keys.values_of(environment.options, "env.").items()
            if key.startswith(_SCALED_KEYS)
        },
    }
    feet = {
        name: {"body": model.body(foot.body).name, "ahead_m": float(foot.stance[0]), "left_m": float(foot.stance[1])}
        for name, foot in zip(robot_model.robot.feet, robot_model.feet, strict=True)
    }
    motors = {
        name: {
            "pose": float(robot_model.standing_pose[at]),
            "action_limit": spec.action_high[at],
            "load_nm": float(rest.loads[at]),
            "torque_nm": float(robot_model.motors[at].torque),
            "mirror": ("-" if mirror.sign[at] < 0 else "") + names[mirror.index[at]] if mirror else None,
        }
        for at, name in enumerate(names)
    }
    return facts | {"feet": feet, "motors": motors, "rewards": _rewards(environment, film)}


def _rewards(environment: RobotEnvironment, film: Path | None) -> dict[str, dict[str, float]]:
    means = MetricWindow()
    with video.Recorder(film, CONTROL_HZ) if film else contextlib.nullcontext() as recorder:
        for step in _at_random(environment):
            means.add(parts := {name: part for name, part in step.metrics.items() if name.startswith("reward/")})
            if broken := [name for name, part in parts.items() if not part.isfinite().all()]:
                raise invalid(f"the term {broken[0]} is NaN or infinite under random actions. Mend it.")
            if recorder:
                recorder.capture(environment)
    return {name.removeprefix("reward/"): {"per_s": CONTROL_HZ * mean} for name, mean in means.take_means().items()}


def _at_random(environment: RobotEnvironment) -> Iterator[Step]:
    scale, random = ActionScale(environment.spec), torch.Generator().manual_seed(0)
    environment.reset(torch.ones(environment.num_envs, dtype=torch.bool))
    for _ in range(_STEPS):
        action = 2 * torch.rand(environment.num_envs, environment.spec.action_dim, generator=random) - 1
        yield (step := environment.step(scale(action)))
        environment.reset(step.terminated | step.truncated)


def draw(environment: RobotEnvironment, path: Path) -> None:
    """Draws the standing pose from three sides, with a ball at each foot and an arrow that points forward."""
    robot_model = environment.robot_model
    with video.named_drawing_errors(), contextlib.closing(Camera(robot_model)) as camera:
        views = [camera.draw(robot_model.standing_qpos, azimuth=azimuth, marked=True) for azimuth in _AZIMUTHS]
    try:
        image.imsave(path, np.hstack(views))
    except OSError as error:
        raise invalid(f"cannot write {path}: {error.strerror}. Choose another --output.") from None
