"""A user's own tasks, with faults on request."""

import os
import signal
import time

import torch

from mpstrain.env import Environment, EnvSpec, Observation, Step


class Counter(Environment):
    """It counts to 3. World 0 then falls, world 1 times out, and the others do both."""

    spec = EnvSpec(obs_dim=1, critic_obs_dim=1, action_low=[2], action_high=[4])

    def __init__(self, context, nan_at=None, nan_worlds=1, die_at=None, hang_at=None, build_s=0, first_step_s=0):
        time.sleep(build_s)
        self.count, self.steps = torch.zeros(context.num_envs), 0
        self.nan_at, self.nan_worlds, self.die_at, self.hang_at = nan_at, nan_worlds, die_at, hang_at
        self.first_step_s = first_step_s

    def reset(self, mask):
        self.count[mask] = 0
        return Observation(self.count[:, None], -self.count[:, None])

    def step(self, action):
        assert not ((action < 2) | (action > 4)).any()
        self.steps += 1
        self.count += 1
        time.sleep(1000 if self.steps == self.hang_at else self.first_step_s if self.steps == 1 else 0)
        if self.steps == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.steps == self.nan_at:
            self.count[: self.nan_worlds] = torch.nan
        over, world = self.count == 3, torch.arange(len(self.count))
        return Step(
            observation=Observation(self.count[:, None], -self.count[:, None]),
            reward=torch.ones_like(self.count),
            terminated=over & (world != 1),
            truncated=over & (world != 0),
        )


def broken(context):
    raise KeyError("no such mesh")


class TrainsOnly(Counter):
    """It fails once the training's 25 steps are over."""

    def step(self, action):
        if self.steps == 25:
            raise RuntimeError("not for playing")
        return super().step(action)
