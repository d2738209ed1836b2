"""A user's own task, with the habits and the mistakes that such tasks have."""

import ctypes
import multiprocessing
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mpstrain.env import Environment, EnvSpec, Mirror, Observation, Step, Symmetry


class Plain(Environment):
    """A point is rewarded for being near the origin, in episodes of five steps."""

    spec = EnvSpec(obs_dim=2, action_low=[-1, -1], action_high=[1, 1])

    def __init__(self, context):
        self.position, self.age, self.steps = torch.zeros(context.num_envs, 2), torch.zeros(context.num_envs), 0

    def reset(self, mask):
        self.position[mask], self.age[mask] = torch.rand_like(self.position)[mask], 0
        return Observation(self.position)

    def step(self, action):
        self.position, self.age, self.steps = self.position + action / 10, self.age + 1, self.steps + 1
        reward = -self.position.norm(dim=1)
        ends = {"terminated": self.age < 0, "truncated": self.age == 5}
        return Step(observation=Observation(self.position), reward=reward, **ends)


class NumpySpec(Plain):
    spec = EnvSpec(
        obs_dim=np.int64(2),
        action_low=-np.ones(2, np.float32),
        action_high=torch.ones(2),
        symmetry=Symmetry(obs=Mirror(np.arange(2), -np.ones(2)), action=Mirror(range(2), (-1, -1))),
        deployment={"gains": {"kp": np.array([1.0, 2.0])}, "action_low": "not the model's"},
    )


class ScalarBounds(Plain):
    spec = EnvSpec(obs_dim=2, action_low=-1.0, action_high=1.0)


class ObjectInSpec(Plain):
    spec = replace(Plain.spec, deployment={"robot": object()})


class NanStart(Plain):
    def reset(self, mask):
        return Observation(torch.tensor([0, torch.nan]).expand_as(self.position))


class NoLoad(Plain):
    def state_dict(self):
        return {"position": self.position}


class IntState(Plain):
    def state_dict(self):
        return {"position": self.position, "steps": self.steps}

    def load_state_dict(self, state):
        self.position, self.steps = state["position"], state["steps"]


class LoadsAnotherKey(IntState):
    state_dict = NoLoad.state_dict


class ChangesLater(Plain):
    """From its third step on, a part of its result is replaced by `env.part`."""

    def __init__(self, context, part: str):
        super().__init__(context)
        self.part = part

    def step(self, action):
        step = super().step(action)
        wrong = {
            "one column": replace(step, observation=Observation(self.position[:, :1])),
            "one row": replace(step, observation=Observation(self.position[:1])),
            "reward column": replace(step, reward=step.reward[:, None]),
            "int flags": replace(step, terminated=step.terminated.long()),
            "text metric": replace(step, metrics={"phase": "walk"}),
            "tuple": (self.position, step.reward),
        }
        return wrong[self.part] if self.steps >= 3 else step


class Talkative(NumpySpec):
    """It prints from Python and from C, and has a metric on odd steps only: the step's number, or NaN."""

    def step(self, action):
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        step = super().step(action)
        return replace(step, metrics={"odd": torch.tensor([self.steps, torch.nan])} if self.steps % 2 else {})


class Forking(Plain):
    def __init__(self, context, pid_file: str, crash_at=None):
        super().__init__(context)
        self.crash_at, self.child = crash_at, multiprocessing.get_context("fork").Process(target=time.sleep, args=[999])
        self.child.start()
        Path(pid_file).write_text(str(self.child.pid))

    def step(self, action):
        if self.steps == self.crash_at:
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().step(action)

    def close(self):
        self.child.terminate()
        self.child.join()
