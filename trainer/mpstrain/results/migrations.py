"""Brings a run's stored configuration up to today's format, so that the run keeps the task that it was trained on.

Never change a value here. A new key of the robots' tasks goes into `_SINCE_FORMAT_2`, with the value at which it has
no effect.
"""

from collections.abc import Mapping
from typing import Any

from mpstrain.contract.config import keys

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

_UNRECORDED = {
    "g1_walk_flat": keys.flatten({"env": _COMMON | _WALKING}),
    "g1_motion_tracking": keys.flatten({"env": _COMMON | _TRACKING}),
}

# A run of any robot task, a user's own included, is known by a key that its kind of task has always had.
_SINCE_FORMAT_2: dict[str, dict[str, object]] = {
    "env.penalty_scale": {
        "env.randomize.enabled": True,
        "env.randomize.start_pose": 0.0,
        "env.held_joints": None,
        "env.observations.action_delay": 0.0,
    },
    "env.gait.hz": {
        "env.commands.dead_band": 0.0,
        "env.observations.gait_clock": 0.0,
        "env.observations.foot_lifts": 0.0,
        "env.observations.feet_ahead": 0.0,
        "env.observations.feet_apart": 0.0,
        "env.observations.feet_down": 0.0,
        "env.rewards.lag": 0.0,
        "env.rewards.restless": 0.0,
        "env.rewards.slip": 0.0,
        "env.rewards.missteps": 0.0,
        "env.rewards.stray_contact": 0.0,
    },
    "env.evaluate_whole_clips": {
        "env.actions_from_clip": False,
        "env.observations.critic_anchor_position": 0.0,
        "env.rewards.hands_down": 0.0,
        "env.terms.hands_down.height": 0.2,
    },
}


def upgraded(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Formats 1 and 2 both have the `schema_version` 1. Since then, that is the format's number."""
    if stored.get("schema_version") != 1 or not isinstance(stored.get("values"), dict):
        return stored
    values = _UNRECORDED.get(str(stored.get("task")), {}) | stored["values"]
    for mark, added in _SINCE_FORMAT_2.items():
        if mark in values and "env.penalty_scale" in values:
            values = added | values
    return {**stored, "schema_version": 3, "values": values}
