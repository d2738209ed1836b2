"""A recipe holds the settings with which a task learns when the user sets nothing.

A run's recipe has two layers: the task's keys from here, and over them the keys that the algorithm's own file lists
under the same name. So a new task can take the name `general`, and every algorithm will suit it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

Keys = Mapping[str, object]


@dataclass(frozen=True)
class Recipe:
    name: str
    keys: Keys


PENDULUM = Recipe(
    "pendulum",
    {
        "algo.num_envs": 32,
        "algo.batch_size": 128,
        "algo.replay_buffer_n": 2000,
        "algo.learning_starts": 32,
        "algo.updates_per_step": 3,
        "algo.max_iterations": 1000,
        "algo.gamma": 0.97,
        "algo.tau": 0.05,
        "algo.algo_params.learning_rate": 3e-3,
        "algo.algo_params.actor_every": 1,
        "algo.algo_params.precision": "float32",
    },
)

# This one is for Gymnasium and for users' own tasks.
GENERAL = Recipe(
    "general",
    {
        "algo.num_envs": 16,
        "algo.batch_size": 256,
        "algo.replay_buffer_n": 32768,
        "algo.learning_starts": 128,
        "algo.updates_per_step": 4,
        "algo.max_iterations": 5000,
        "algo.save_interval": 2500,
        "algo.tau": 0.02,
        "algo.algo_params.learning_rate": 1e-3,
        "algo.algo_params.actor_every": 2,
    },
)

# A GPU takes these recipes as they are, since they are the ones that have been seen to learn.
_ROBOT: Keys = {
    "algo.num_envs": 704,
    "algo.batch_size": 128,
    "algo.replay_buffer_n": 512,
    "algo.learning_starts": 10,
    "algo.updates_per_step": 8,
    "algo.max_iterations": 5000,
    # On a GPU the ring holds only seconds of work, and takes longer than that to write.
    "algo.save_interval": 0,
    "algo.save_interval_s": 300,
    "algo.gamma": 0.97,
    "algo.tau": 0.05,
    "algo.algo_params.learning_rate": 1e-3,
    "algo.algo_params.actor_every": 2,
    "algo.algo_params.n_step": 3,
}
WALKING = Recipe("walking", {**_ROBOT, "algo.use_symmetry": True, "algo.batch_size": 176})
TROTTING = Recipe(
    "walking",
    {
        **_ROBOT,
        "algo.use_symmetry": True,
        "algo.num_envs": 768,
        "algo.updates_per_step": 6,
        "algo.max_iterations": 4500,
    },
)
TRACKING = Recipe("tracking", {**_ROBOT, "algo.batch_size": 256, "algo.gamma": 0.98, "algo.max_iterations": 12_000})

# A run whose algorithm has no proven recipe for its task must give these keys itself.
SIZES = ("algo.num_envs", "algo.batch_size", "algo.updates_per_step", "algo.max_iterations")
