"""Steps a G1 task from a chosen state, and the same state in plain MuJoCo, for a test to work out its own values.

All that the tests of rewards and episode ends know of a task's inside is here.
"""

import mujoco
import numpy as np
import torch

from mpstrain.config.keys import flatten
from mpstrain.config.task_options import Randomize, RobotOptions
from mpstrain.env import Context
from mpstrain.robots import G1
from mpstrain.robots.model import RobotModel
from mpstrain.run import migrations
from mpstrain.tasks.loader import build_environment

STEP_SECONDS, PHYSICS_STEPS = 0.02, 3
STANDING = np.array(RobotModel(G1).standing_pose)
JOINTS = len(STANDING)
X, Y, Z = np.eye(3)
UNVARIED = flatten({"env.randomize": Randomize(enabled=False).in_effect().model_dump()})


def stored_keys(task, values=None):
    """The keys of a run that a release stored with these values, as they are read today."""
    return migrations.migrated_config({"schema_version": 1, "task": task, "values": values or {}})["values"]


def build(name, worlds=1, **options):
    """Nothing is randomised but what `options` ask for."""
    context = Context(num_envs=worlds, seed=0, device=torch.device("cpu"), simulator="mujoco", threads=1)
    keys = UNVARIED | {f"env.{key.removeprefix('env.')}": value for key, value in options.items()}
    task = build_environment(name, keys, context)
    task.reset(torch.ones(worlds, dtype=torch.bool))
    return task


def plain_model(**options):
    return RobotModel(G1, RobotOptions(**options)).model


def state_of(task, name):
    return task.state[name]


def set_state(task, **values):
    for name, value in values.items():
        state_of(task, name).copy_(torch.as_tensor(np.array(value)))


def step_from(task, qpos, qvel, action, last_action, **state):
    """Each array is one world's, or has a row for each. `state` sets the task's own, such as `age`."""
    set_state(task, actions=np.reshape(last_action, (-1, 1, JOINTS)), **state)
    qpos, qvel, action = (torch.tensor(np.atleast_2d(array), dtype=torch.float32) for array in (qpos, qvel, action))
    task.simulator.place(torch.ones(len(qpos), dtype=torch.bool), qpos, qvel)
    return task.step(action)


def plain_data(model, qpos, qvel=0):
    data = mujoco.MjData(model)
    data.qpos, data.qvel = qpos, qvel
    mujoco.mj_forward(model, data)
    return data


def plain_step(model, qpos, qvel, joint_targets):
    """As MuJoCo leaves it: bodies and contacts are those at the start of the last physics step."""
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = qpos, qvel, joint_targets
    mujoco.mj_step(model, data, PHYSICS_STEPS)
    return data


def joints(base=STANDING, **changes):
    """`base`, with each change added to the joints whose names hold its key."""
    return base + [sum(change for word, change in changes.items() if word in name) for name in G1.joints]


def rotation(axis, angle):
    quat = np.zeros(4)
    mujoco.mju_axisAngle2Quat(quat, np.array(axis, float) / np.linalg.norm(axis), angle)
    return matrix_of(quat)


def matrix_of(quat):
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, quat)
    return matrix.reshape(3, 3)


def quat_of(matrix):
    quat = np.zeros(4)
    mujoco.mju_mat2Quat(quat, matrix.ravel())
    return quat


def qpos_of(position, orientation, angles):
    return np.concatenate((position, quat_of(orientation), angles))


def part(step, term):
    """The term's part in the step's reward, as a mean over the worlds."""
    return step.metrics[f"reward/{term}"].mean().item()


def ending(step):
    return {name for name in ("terminated", "truncated") if getattr(step, name).item()}
