"""Brings what a release has stored up to today's format. No other file knows that older formats exist.

Never change a value here. A new term of a robot's task needs nothing, since a run has only the terms that it recorded.
Any other new key of those tasks needs a new format, whose migration gives the value at which that key has no effect.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mpstrain.config import keys
from mpstrain.config.registry import TASKS
from mpstrain.config.task_options import terms_off
from mpstrain.run import layout

Values = dict[str, Any]

# Format 1 recorded only the `env.*` keys that were given. These were the defaults of its tasks.
_COMMON = {
    "model_file": None,
    "max_contacts": 128,
    "max_constraints": 256,
    "history": 1,
    "action_limit": 1.0,
    "penalty_scale": [0.0625, 0.125],
    "randomize": {
        "friction": None,
        "mass": None,
        "center_of_mass": 0,
        "gains": None,
        "push_speed": 0,
        "action_delay": 0,
    },
}
_WALKING = {
    "episode_seconds": 20,
    "action_scale": 1,
    "terrain": "flat",
    "terrain_height": 0.05,
    "commands": {
        "vx": [-0.6, 1],
        "vy": [-0.4, 0.4],
        "yaw_rate": [-0.8, 0.8],
        "seconds": None,
        "standing_share": 0,
        "limit_share": 0,
        "zero_share": 0,
        "min_speed": 0.2,
    },
    "gait": {"hz": 1.5, "offsets": None, "pauses": False},
    "observations": {
        "base_angular_velocity": 0.25,
        "gravity": 1,
        "joint_position_minus_standing_pose": 1,
        "joint_velocity": 0.05,
        "last_action": 1,
        "command_vx_vy_yaw_rate": 1,
        "gait_phase_left_right": 1,
        "base_linear_velocity": 2,
        "recent_miss": 0,
    },
    "rewards": {
        "velocity": 2,
        "yaw_rate": 1.5,
        "foot_height": 5,
        "alive": 10,
        "sway": -1,
        "tilt": -10,
        "action_rate": -4,
        "foot_tilt": -20,
        "pose": -0.5,
        "fidget": 0,
        "close_feet": 0,
        "hip_twist": 0,
        "lag": 0,
    },
    "terms": {
        "miss": {"seconds": 0},
        "measured_miss": {"seconds": 0.5},
        "velocity": {"width": 0.5, "power": 2},
        "yaw_rate": {"width": 0.5, "power": 2},
        "foot_height": {"width": 0.2, "swing_height": 0.09},
        "close_feet": {"gap": 0.18},
        "fallen": {"degrees": 65, "height": 0.3},
    },
}
_TRACKING = {
    "episode_seconds": 10,
    "action_scale": 2,
    "motion_file": None,
    "motion_fps": None,
    "evaluate_whole_clips": False,
    "observations": {
        "reference_joint_position": 1,
        "reference_joint_velocity": 1,
        "reference_anchor_position_in_anchor_frame": 1,
        "reference_anchor_x_and_y_axes_in_anchor_frame": 1,
        "base_linear_velocity": 1,
        "base_angular_velocity": 1,
        "joint_position_minus_standing_pose": 1,
        "joint_velocity": 1,
        "last_action": 1,
        "body_positions": 1,
        "body_axes": 1,
        "critic_linear_velocity": 1,
    },
    "rewards": {
        "anchor_position": 1,
        "anchor_rotation": 0.5,
        "body_position": 2,
        "body_rotation": 1,
        "body_velocity": 1,
        "body_spin": 1,
        "action_rate": -0.1,
        "joint_limits": -2,
        "contacts": -0.1,
    },
    "terms": {
        "anchor_position": {"width": 0.3},
        "anchor_rotation": {"width": 0.4},
        "body_position": {"width": 0.3},
        "body_rotation": {"width": 0.4},
        "body_velocity": {"width": 1},
        "body_spin": {"width": 3.14},
        "lost": {"height": 0.5, "tilt": 0.8},
    },
}

_UNRECORDED_IN_FORMAT_1 = {
    "g1_walk_flat": keys.flatten({"env": _COMMON | _WALKING}),
    "g1_motion_tracking": keys.flatten({"env": _COMMON | _TRACKING}),
}

# A run of any robot task, a user's own included, is known by a key that its kind of task has always had.
_NEW_IN_FORMAT_3: dict[str, Values] = {
    "env.gait.hz": {
        "env.commands.dead_band": 0.0,
        "env.terminations.fallen": True,
        "env.stair_height": 0.12,
        "env.stair_depth": 0.3,
        "env.slope": 0.35,
        "env.terrain_curriculum": True,
    },
    "env.evaluate_whole_clips": {
        "env.actions_from_clip": False,
        "env.terminations.lost": True,
        "env.accept_odd_clips": True,
        "env.motion_quaternion": None,
    },
    "env.penalty_scale": {
        "env.randomize.enabled": True,
        "env.randomize.start_pose": 0.0,
        "env.randomize.strength": None,
        "env.randomize.twist_friction": 0.0,
        "env.randomize.push_seconds": 5.0,
        "env.held_joints": None,
        "env.stiff_joints": None,
        "env.stiffness": 1.0,
        "env.check_robot": False,
        "env.self_friction": False,
    },
}


def _from_format_1(task: str, values: Values) -> Values:
    return _UNRECORDED_IN_FORMAT_1.get(task, {}) | values


def _from_format_2(task: str, values: Values) -> Values:
    marks = _NEW_IN_FORMAT_3.keys() & values.keys() if "env.penalty_scale" in values else ()
    return {key: value for mark in sorted(marks) for key, value in _NEW_IN_FORMAT_3[mark].items()} | values


# Format 2 kept the number 1. The first migration finds nothing to do in it.
_MIGRATIONS: list[Callable[[str, Values], Values]] = [_from_format_1, _from_format_2]
_LONGEST_COMPILING_S = 600
_FORMAT = len(_MIGRATIONS) + 1


def unrecorded_state(algorithm: str) -> dict[str, float]:
    """Returns what a checkpoint's state may lack. In format 1, every replay began with its run."""
    return {"loop/replay_start": 0, "loop/seconds": 0.0} | (
        {"agent/reward_limit._extra_state": 1.0} if algorithm == "sac" else {}
    )


def migrated_config(stored: object) -> object:
    """Applies the migrations from the config's number on. Anything else is left for its reader to refuse."""
    match stored:
        case {"schema_version": int(number), "task": str(task), "values": dict(values), **rest} if (
            1 <= number <= _FORMAT
        ):
            for migrate in _MIGRATIONS[number - 1 :]:
                values = migrate(task, values)
            return {**rest, "schema_version": _FORMAT, "task": task, "values": _newer_terms_off(task, values) | values}
    return stored


def _newer_terms_off(task: str, values: Values) -> Values:
    """Turns off each of our terms that the run did not record. A user's task may have those of any of its kind."""
    kin = [
        entry
        for entry in TASKS.values()
        if entry.name == task
        or (
            task not in TASKS and entry.base_options and set(keys.known_keys(entry.base_options, "env.")) <= set(values)
        )
    ]
    return {key: off for entry in kin for key, off in terms_off(entry.defaults).items() if key not in values}


def lacks_robot_facts(deployment: Mapping[str, Any]) -> bool:
    """Before format 3, a robot's policy stored too few of the facts that an export gives."""
    return "joint_names" in deployment and "foot_offsets" not in deployment


def was_written_in_place(directory: Path) -> bool:
    """Tells a run that this user trained before format 3, when nothing noted that, from a copy or a download.

    An attempt wrote its config shortly before it named its event file by the time. A file's ctime cannot be set, so in
    a copy it is later than that.
    """
    config = (directory / layout.CONFIG).stat()
    times = [path.name.split(".")[3] for path in directory.glob(layout.EVENTS)]
    began = max((int(time) for time in times if time.isdecimal()), default=0)
    return config.st_uid == os.getuid() and 0 <= began - int(config.st_ctime) <= _LONGEST_COMPILING_S
