"""Holds the two workloads behind UniLab's published figures, with which `bench sharing` compares.

They have those runs' sizes, and are for timing only: we have not seen them learn.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mpstrain.contract.config.keys import flatten, known_keys
from mpstrain.contract.config.registry import find_algorithm
from mpstrain.contract.config.settings import TrainRequest, settings_model


class Workload(NamedTuple):
    task: str
    algorithm: str
    keys: Mapping[str, object]

    def request(self, algorithm: str | None, simulator: str | None, given: Mapping[str, object]) -> TrainRequest:
        """The benchmark sets the iterations. Another algorithm gets those of the workload's keys that it has."""
        algorithm = find_algorithm(algorithm or self.algorithm).name
        known = known_keys(settings_model(algorithm)).keys() - {"algo.max_iterations"}
        kept = {key: value for key, value in self.keys.items() if key in known or key.startswith("env.")}
        return TrainRequest(self.task, algorithm, simulator, kept | dict(given))


_ALGO = {"num_envs": 2048, "replay_buffer_n": 512, "learning_starts": 10, "use_symmetry": False}
_PARAMS = {"learning_rate": 3e-4, "n_step": 1, "num_atoms": 101}
_ENV = {"history": 1, "held_joints": None, "randomize.enabled": False}

_WALKING = {
    "algo": _ALGO | {"batch_size": 8192, "updates_per_step": 8, "max_iterations": 5000, "gamma": 0.97, "tau": 0.125},
    "algo.algo_params": _PARAMS
    | {
        "actor_every": 4,
        "actor_layers": [512, 256, 128],
        "critic_layers": [768, 384, 192],
        "value_range": 20,
        "initial_alpha": 0.001,
        "entropy_ratio": 0,
        "final_rate_share": 1,
        "smoothness": 0,
    },
    "env": _ENV,
    # This leaves 98 observations for the actor, and 104 for the critics.
    "env.observations": {"foot_lifts": 0, "feet_ahead": 0, "feet_apart": 0, "feet_down": 0, "action_delay": 0},
}
_TRACKING = {
    "algo": _ALGO | {"batch_size": 2048, "updates_per_step": 4, "max_iterations": 20000, "gamma": 0.99, "tau": 0.05},
    "algo.algo_params": _PARAMS
    | {"actor_every": 2, "actor_width": 128, "critic_width": 256, "blocks": 2, "initial_alpha": 0.01},
    "env": _ENV | {"actions_from_clip": False, "action_scale": 2, "action_limit": 1},
    # This leaves 160 observations for the actor, and 289 for the critics.
    "env.observations": {
        "reference_anchor_position_in_anchor_frame": 1,
        "base_linear_velocity": 1,
        "critic_anchor_position": 0,
        "action_delay": 0,
    },
}

WORKLOADS = {
    "walking": Workload("g1_walk_flat", "fastsac", flatten(_WALKING)),
    "tracking": Workload("g1_motion_tracking", "flashsac", flatten(_TRACKING)),
}
