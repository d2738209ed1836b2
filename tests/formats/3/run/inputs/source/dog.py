from pathlib import Path

from mpstrain.robots import Motor, Robot, velocity_task

dog = Robot(
    name="dog",
    model_file=Path(__file__).with_name("dog.xml"),
    motors={
        "hip": Motor(kp=20, kv=1, torque=23.7, armature=0.01, action_limit=0.6),
        "thigh": Motor(kp=20, kv=1, torque=23.7, armature=0.01),
        "calf": Motor(kp=40, kv=2, torque=45.4, armature=0.02, action_limit=0.8),
    },
    standing_pose={"thigh": 0.8, "calf": -1.5},
    feet=["FL_foot", "FR_foot", "RL_foot", "RR_foot"],
    mirror=("L", "R"),
)

task = velocity_task(dog)
