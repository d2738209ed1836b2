"""Registers tasks with mjlab as a user's package does."""

from mjlab.tasks.registry import load_env_cfg, load_rl_cfg, register_mjlab_task

config, runner = load_env_cfg("Mjlab-Cartpole-Balance"), load_rl_cfg("Mjlab-Cartpole-Balance")
runner.clip_actions = 0.5
runner.obs_groups = {"actor": ("actor", "critic"), "critic": ("actor", "critic")}
register_mjlab_task("Own-Cartpole", config, config, runner)
