"""Stable-Baselines3's SAC on Pendulum-v1, in a process of its own: `MODE THREADS SEED`, with MODE rate or learn."""

import sys
import time

import torch
from stable_baselines3 import SAC

from tests.benchmarks.pendulum_score import TARGET, score

mode, threads, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(threads)
model = SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3, seed=seed, device="cpu")
if mode == "rate":
    model.learn(200)
    started = time.perf_counter()
    model.learn(600, reset_num_timesteps=False)
    print(600 / (time.perf_counter() - started))
else:
    judging, reached = 0.0, -1e9
    while reached <= TARGET:
        model.learn(100, reset_num_timesteps=False)
        now = time.time()
        reached, at = score(lambda obs: model.predict(obs, deterministic=True)[0]), now - judging
        judging += time.time() - now
    print(at)
