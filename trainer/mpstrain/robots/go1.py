"""Describes Unitree's Go1, which has four legs of three joints, and its task."""

from mpstrain.robots.robot import Motor, Published, Robot
from mpstrain.robots.velocity import walking

_LEGS = ("FR", "FL", "RR", "RL")

GO1 = Robot(
    name="unitree_go1",
    model_file=Published("asset_zoo/robots/unitree_go1/xmls/go1.xml", ("unitree_go1", "go1")),
    joints=tuple(f"{leg}_{joint}_joint" for leg in _LEGS for joint in ("hip", "thigh", "calf")),
    motors={
        "hip": Motor(kp=15.9, kv=1.01, torque=23.7, armature=0.00403, action_limit=0.6),
        "thigh": Motor(kp=15.9, kv=1.01, torque=23.7, armature=0.00403),
        "calf": Motor(kp=35.8, kv=2.28, torque=35.55, armature=0.00906, action_limit=0.8),
    },
    standing_pose={"R_hip": 0.1, "L_hip": -0.1, "thigh": 0.9, "calf": -1.8},
    feet=_LEGS,
    mirror=("L", "R"),
    max_contacts=48,
    max_constraints=128,
)
GO1_KEYS = {
    "env.action_scale": 0.75,
    "env.gait.hz": 2.5,
    "env.rewards.missteps": -5,
    "env.rewards.restless": -5,
    "env.rewards.slip": -18,
    "env.terms.foot_height.swing_height": 0.1,
    "env.terms.foot_height.width": 0.06,
    "env.terms.fallen.height": 0.15,
}
GO1_WALK = walking(GO1).with_keys(GO1_KEYS)
