"""One small Gymnasium task, in the forms that people's environments take. Use it as gym:tests.tasks.odd_gyms:NAME."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple


class Slider(gymnasium.Env):
    """The first two actions push a point, which is rewarded for being near the origin."""

    action_space = Box(-1, 1, (2,))
    observation_space = Box(-5, 5, (2,))

    def observe(self):
        return self.position

    def reward(self):
        return -float(np.linalg.norm(self.position))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.age = self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.position, self.age = (self.position + action.ravel()[:2] / 4).clip(-5, 5), self.age + 1
        return self.observe(), self.reward(), False, False, {}


def registered(environment):
    gymnasium.register(environment.__name__, environment, max_episode_steps=getattr(environment, "limit", 10))
    return environment


@registered
class LegacySeed(Slider):
    def reset(self, *, seed=None, options=None):
        self.legacy = np.random.RandomState(seed)
        return super().reset(seed=seed)


@registered
class OldReset(Slider):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


@registered
class NoSeed(Slider):
    def reset(self):
        return super().reset()


@registered
class OldStep(Slider):
    def step(self, action):
        return *super().step(action)[:3], {}


@registered
class ShortObs(Slider):
    def observe(self):
        return self.position[:1]


@registered
class ShortLater(Slider):
    def observe(self):
        return self.position[: 2 if self.age < 3 else 1]


@registered
class ArrayReward(Slider):
    def reward(self):
        return np.full(1, super().reward())


@registered
class TwoRewards(Slider):
    def reward(self):
        return -np.abs(self.position)


@registered
class HugeReward(Slider):
    def reward(self):
        return 1e6 * super().reward()


@registered
class History(Slider):
    observation_space = Box(-5, 5, (3, 2, 2))

    def observe(self):
        return np.broadcast_to(self.position, (3, 2, 2))


@registered
class FloatImage(Slider):
    observation_space = Box(0, 1, (1, 64, 64))


@registered
class FloatMax(Slider):
    action_space = Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,))


@registered
class Unbounded(Slider):
    action_space = Box(-np.inf, np.inf, (2,))


@registered
class Double(Slider):
    action_space = Box(-0.3, 0.3, (2, 3), np.float64)


@registered
class Goal(Slider):
    observation_space = Dict({"position": Slider.observation_space, "goal": Tuple((Box(-1, 1, (1, 2)), Discrete(3)))})

    def observe(self):
        return {"position": self.position, "goal": (np.zeros((1, 2)), 2)}


@registered
class MissingKey(Goal):
    def observe(self):
        return {"position": self.position}


@registered
class LockedGoal(Goal):
    action_space = Box(np.float32([-1, -1, 0.5]), np.float32([1, 1, 0.5]))


@registered
class Endless(Slider):
    limit = None

    def reward(self):
        return 1
