"""A recipe holds the settings with which a task learns when the user sets nothing. The registry gives each task one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mpstrain.config.keys import flatten

Values = Mapping[str, object]

# A run whose algorithm has not been seen to learn its task must give these keys itself.
SIZES = ("algo.num_envs", "algo.batch_size", "algo.updates_per_step", "algo.max_iterations")


@dataclass(frozen=True)
class Recipe:
    # These are the keys under `algo`, and those under `algo.algo_params` that every algorithm gets.
    algo: Values
    params: Values
    # Each algorithm's own parameters go over those. One that is not listed keeps its defaults.
    own_params: Mapping[str, Values]
    # This is for a simulator that steps its worlds on the learner's GPU.
    replay_on_the_gpu: bool = False
    # On stairs and slopes, the defaults of the first keys are multiplied by these factors, and the second are replaced.
    factors_on_ridges: Mapping[str, float] = field(default_factory=dict)
    on_ridges: Values = field(default_factory=dict)

    def keys(self, algorithm: str) -> dict[str, object]:
        return flatten({"algo": self.algo, "algo.algo_params": {**self.params, **self.own_params.get(algorithm, {})}})


# The atoms of FastSAC's paper suit only the G1's rewards, so other tasks have theirs scaled.
_SCALED_REWARDS = {"scale_rewards": True, "value_range": 5, "entropy_ratio": 1}

PENDULUM = Recipe(
    algo={
        "num_envs": 32,
        "batch_size": 128,
        "replay_buffer_n": 2000,
        "learning_starts": 32,
        "updates_per_step": 3,
        "max_iterations": 1000,
        "gamma": 0.97,
        "tau": 0.05,
    },
    params={"learning_rate": 3e-3, "actor_every": 1, "precision": "float32"},
    own_params={
        "sac": {"actor_layers": [64, 64], "critic_layers": [64, 64], "scale_rewards": True},
        "fastsac": {"actor_layers": [64, 64], "critic_layers": [64, 64], **_SCALED_REWARDS},
        "flashsac": {"actor_width": 32, "critic_width": 32, "blocks": 1},
        "warpsac": {"actor_width": 32, "critic_width": 32, "blocks": 1},
    },
)

# This one is for Gymnasium and for users' own tasks.
GENERAL = Recipe(
    algo={
        "num_envs": 16,
        "batch_size": 256,
        "replay_buffer_n": 32768,
        "learning_starts": 128,
        "updates_per_step": 4,
        "max_iterations": 5000,
        "save_interval": 2500,
        "tau": 0.02,
    },
    params={"learning_rate": 1e-3, "actor_every": 2},
    own_params={
        "sac": {"initial_alpha": 0.2, "scale_rewards": True},
        "fastsac": {"actor_layers": [256, 128], "critic_layers": [256, 256], **_SCALED_REWARDS},
        "flashsac": {"actor_width": 32, "critic_width": 64, "blocks": 1},
        "warpsac": {"actor_width": 32, "critic_width": 64, "blocks": 1},
    },
)


# A robot that does not see the steps must lift its feet over any, and now and then strikes one.
_ON_RIDGES = {
    "algo.max_iterations": 3,
    "env.action_scale": 1.4,
    "env.gait.hz": 0.8,
    "env.terms.foot_height.swing_height": 1.7,
    "env.terms.foot_height.width": 2,
    "env.terms.fallen.height": 0.6,
    "env.rewards.foot_height": 1.5,
    "env.rewards.slip": 0.4,
    "env.rewards.missteps": 0.5,
}


def _for_a_robot(algo: Values, fastsac: Values) -> Recipe:
    """A GPU takes these recipes as they are, since they are the ones that have been seen to learn."""
    flashsac = {"actor_width": 64, "critic_width": 96, "blocks": 1, "initial_alpha": 0.003}
    return Recipe(
        algo={
            "replay_buffer_n": 512,
            "learning_starts": 10,
            # On a GPU the ring holds only seconds of work, and takes longer than that to write.
            "save_interval": 0,
            "save_interval_s": 300,
            "tau": 0.05,
            **algo,
        },
        params={"learning_rate": 1e-3, "actor_every": 2, "n_step": 3},
        own_params={
            "sac": {"initial_alpha": 0.003, "entropy_ratio": 0.5, "scale_rewards": True},
            "fastsac": {
                "actor_layers": [256, 128],
                "critic_layers": [256, 128],
                "num_atoms": 51,
                "entropy_ratio": 0.75,
                "final_rate_share": 0.05,
                **fastsac,
            },
            "flashsac": flashsac,
            # A row's weight falls over the life of the ring.
            "warpsac": {**flashsac, "age_decay": 512},
        },
        replay_on_the_gpu=True,
        factors_on_ridges=_ON_RIDGES,
        on_ridges={"env.observations.critic_height_scan": 5.0},
    )


_ON_FOOT = {"gamma": 0.97, "use_symmetry": True}
# With fewer updates, the G1 is sure-footed on some seeds and not on others.
WALKING = _for_a_robot(
    {"num_envs": 512, "batch_size": 192, "updates_per_step": 16, "max_iterations": 8000, **_ON_FOOT},
    fastsac={"initial_alpha": 0.003, "smoothness": 0.15},
)
_TROTTING_SIZES = {"num_envs": 768, "batch_size": 128, "updates_per_step": 6}
TROTTING = _for_a_robot(
    {**_TROTTING_SIZES, "max_iterations": 4500, **_ON_FOOT}, fastsac={"initial_alpha": 0.003, "smoothness": 0.08}
)
# With the Go1's few updates, the Go2 can be left in a crouch in which it keeps falling. On ridges, where its steps cost
# less and it trains three times as long, they are enough.
THOROUGH_TROTTING = replace(
    TROTTING,
    algo={**TROTTING.algo, "num_envs": 512, "batch_size": 192, "updates_per_step": 12},
    on_ridges={**TROTTING.on_ridges, **flatten({"algo": _TROTTING_SIZES}), "env.penalty_scale": (1.0, 1.0)},
)
TRACKING = _for_a_robot(
    {"num_envs": 704, "batch_size": 256, "updates_per_step": 8, "max_iterations": 12_000, "gamma": 0.98},
    # Tracking pays a quarter as much as walking.
    fastsac={"initial_alpha": 0.001, "smoothness": 0.01, "value_range": 6},
)
