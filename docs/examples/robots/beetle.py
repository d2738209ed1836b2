from pathlib import Path

from mpstrain.robots import Motor, Robot, velocity_task

beetle = Robot(
    name="beetle",
    model_file=Path(__file__).with_name("beetle.xml"),
    # Each key is looked for in the joints' names.
    motors={
        "swing": Motor(kp=12, kv=0.4, torque=6, armature=0.003, action_limit=0.7),
        "lift": Motor(kp=20, kv=0.6, torque=8, armature=0.003, action_limit=0.6),
        "knee": Motor(kp=20, kv=0.6, torque=8, armature=0.003, action_limit=0.6),
    },
    standing_pose={"lift": -0.2, "knee": 0.3},
    feet=[f"{side}_{leg}_foot" for side in ("left", "right") for leg in ("front", "middle", "rear")],
    mirror=("left", "right"),
)

task = velocity_task(beetle)
