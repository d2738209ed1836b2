"""The settings with which each task learns under each algorithm, when the user sets nothing."""

Recipe = dict[str, object]


def recipe(task: str, algorithm: str, simulator: str, *, gpu: bool) -> Recipe:
    """Dotted keys. The GPU scale needs the simulator on the GPU too."""
    if task == "pendulum":
        return _PENDULUM | _small_networks(algorithm, 64) | _ANY_REWARDS.get(algorithm, {})
    if task not in _G1_TASKS:
        return _GENERAL | _GENERAL_BY_ALGORITHM[algorithm] | _ANY_REWARDS.get(algorithm, {})
    family = "flashsac" if algorithm == "warpsac" else algorithm
    values = _G1[algorithm] | _G1_TASKS[task].get("all", {}) | _G1_TASKS[task].get(family, {})
    if gpu and simulator == "mjwarp":
        return values | _G1_ON_GPU
    return values | _G1_ON_CPU | _G1_ON_CPU_BY_ALGORITHM[algorithm]


def _keys(params: Recipe | None = None, *, steps: int | None = None, **algo: object) -> Recipe:
    return (
        {f"algo.{name}": value for name, value in algo.items()}
        | {f"algo.algo_params.{name}": value for name, value in (params or {}).items()}
        | ({"training.env_steps_per_sync": steps} if steps else {})
    )


def _small_networks(algorithm: str, width: int) -> Recipe:
    if algorithm in ("sac", "fastsac"):
        return _keys({"actor_layers": [width, width], "critic_layers": [width, width], "actor_every": 1})
    return _keys({"actor_width": width // 2, "critic_width": width // 2, "blocks": 1, "actor_every": 1})


# FastSAC's atoms suit the G1's rewards only.
_ANY_REWARDS = {"fastsac": _keys({"scale_rewards": True, "value_range": 5, "entropy_ratio": 1})}

_PENDULUM = _keys(
    {"learning_rate": 3e-3, "precision": "float32"},
    num_envs=32,
    batch_size=128,
    replay_buffer_n=2000,
    learning_starts=32,
    updates_per_step=3,
    max_iterations=1000,
    gamma=0.97,
    tau=0.05,
)

# For Gymnasium and for users' own tasks.
_GENERAL = _keys(
    {"learning_rate": 1e-3},
    num_envs=16,
    batch_size=256,
    replay_buffer_n=32768,
    learning_starts=128,
    updates_per_step=4,
    max_iterations=5000,
    save_interval=2500,
    tau=0.02,
)
_GENERAL_BY_ALGORITHM = {
    "sac": _keys({"actor_every": 2, "initial_alpha": 0.2}),
    "fastsac": _keys({"actor_layers": [256, 128], "critic_layers": [256, 256], "actor_every": 2}),
    "flashsac": _keys({"actor_width": 32, "critic_width": 64, "blocks": 1}),
    "warpsac": _keys({"actor_width": 32, "critic_width": 64, "blocks": 1}),
}

_G1_COMMON = _keys(gamma=0.97, replay_buffer_n=512, learning_starts=10, max_iterations=5000)
_G1_FLASH = _G1_COMMON | _keys(num_envs=1024, batch_size=2048, updates_per_step=2, tau=0.01)
_G1 = {
    "sac": _G1_COMMON | _keys({"initial_alpha": 0.01, "entropy_ratio": 0.5}, batch_size=4096, tau=0.05),
    "fastsac": _G1_COMMON | _keys(num_envs=4096, batch_size=8192, updates_per_step=4, tau=0.125),
    "flashsac": _G1_FLASH,
    "warpsac": _G1_FLASH | _keys({"normalize_weights": False}),
}
_G1_TASKS = {
    "g1_walk_flat": {
        "all": _keys(num_envs=2048, updates_per_step=8),
        "fastsac": _keys({"initial_alpha": 0.001}),
        "flashsac": _keys(num_envs=4096, tau=0.05),
    },
    "g1_motion_tracking": {
        "all": _keys(num_envs=2048, gamma=0.99, tau=0.05, updates_per_step=4, max_iterations=20000),
        "fastsac": _keys({"num_atoms": 501, "actor_every": 2, "initial_alpha": 0.1, "entropy_ratio": 0.5}),
    },
}

# The ring holds seconds of a GPU's work and takes longer to write, so a count of iterations is no measure here.
_G1_ON_GPU = _keys(save_interval=0, save_interval_s=300) | {"training.replay_pipeline": "gpu_resident"}

_G1_ON_CPU = _keys(
    {"n_step": 3, "learning_rate": 1e-3, "actor_every": 2, "initial_alpha": 0.003},
    num_envs=128,
    batch_size=512,
    replay_buffer_n=2048,
    updates_per_step=2,
    max_iterations=20000,
    save_interval=5000,
    gamma=0.97,
    tau=0.05,
)
_G1_ON_CPU_BY_ALGORITHM = {
    "sac": {},
    "fastsac": _keys({"actor_layers": [256, 128], "critic_layers": [384, 192], "num_atoms": 101}),
    "flashsac": _keys({"actor_width": 64, "critic_width": 96, "blocks": 1}),
    "warpsac": _keys({"actor_width": 64, "critic_width": 96, "blocks": 1, "normalize_weights": True}),
}
