"""One judge for both sides: 20 fixed episodes of Gymnasium's own Pendulum-v1, without exploration noise."""

import gymnasium

TARGET = -200


def score(act):
    worlds, total = gymnasium.make_vec("Pendulum-v1", 20), 0
    obs, _ = worlds.reset(seed=0)
    for _ in range(200):
        obs, reward, *_ = worlds.step(act(obs))
        total += reward.mean()
    return total
