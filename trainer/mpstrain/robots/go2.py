"""Describes Unitree's Go2, which walks with the Go1's task."""

from dataclasses import replace
from pathlib import Path

from mpstrain.robots.go1 import GO1_KEYS
from mpstrain.robots.robot import Motor, Robot
from mpstrain.robots.terms import Reward
from mpstrain.robots.velocity import scuff, walking

_LEGS = ("FL", "FR", "RL", "RR")

GO2 = Robot(
    name="unitree_go2",
    model_file=Path(__file__).with_name("go2.xml"),
    joints=tuple(f"{leg}_{joint}_joint" for leg in _LEGS for joint in ("hip", "thigh", "calf")),
    motors={
        "hip": Motor(kp=20, kv=1, torque=23.7, armature=0.01, action_limit=0.6),
        "thigh": Motor(kp=20, kv=1, torque=23.7, armature=0.01),
        "calf": Motor(kp=40, kv=2, torque=45.43, armature=0.02, action_limit=0.8),
    },
    # Unitree's runner stands it up in this pose. On legs that are more bent, its round feet roll faster.
    standing_pose={"thigh": 0.8, "calf": -1.5},
    feet=tuple(f"{leg}_foot" for leg in _LEGS),
    mirror=("L", "R"),
    max_contacts=48,
    max_constraints=128,
)
GO2_KEYS = GO1_KEYS | {
    # At their full size from the start, the costs of a step can teach a robot only to stand.
    "env.penalty_scale": (0.5, 1.0),
    # Under softer or rarer pushes it falls so seldom in training that it does not learn to catch itself.
    "env.randomize.push_speed": 0.9,
    "env.randomize.push_seconds": 3,
}
_FOR_HARDWARE = {
    # Slippery floors are the hard ones, and it must meet many to plant its feet on them. A gait that holds on these
    # also holds on floors with much more grip.
    "env.randomize.friction": (0.25, 0.8),
    "env.observations.grip_and_strength": 2,
    "env.randomize.twist_friction": 4,
    # These keep up its speed on such floors. With a stronger `lag` it falls on them, and with a stronger `slip` it
    # misses the rate of turn.
    "env.rewards.lag": -9,
    "env.rewards.yaw_rate": 6,
    "env.rewards.slip": -28,
}
GO2_WALK = (
    replace(walking(GO2), like="go2_walk_flat")
    # `slip` sees no foot that is dragged as it leaves the ground, since it is up by the end of that step.
    .with_terms(Reward("scuff", scuff, -8, eased=True, parameters={"height": 0.015}))
    .with_keys(GO2_KEYS | _FOR_HARDWARE)
)
