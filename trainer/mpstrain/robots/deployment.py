"""Lists what a controller must know of the robot in order to run a policy. It goes into `policy.json`."""

from mpstrain.robots import ground, model_files
from mpstrain.robots.rig import Rig
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS


def describe(rig: Rig, action_scale: float) -> dict[str, object]:
    model = rig.model
    return {
        "robot": rig.robot.name,
        "model": model_files.describe(rig.model_file or rig.robot.model_file),
        "base_body": model.body(rig.base).name,
        "frame": "velocities, gravity and commands are in base_body's frame: x forward, y left, z up",
        "control_hz": CONTROL_HZ,
        "physics_hz": CONTROL_HZ * SUBSTEPS,
        "floor_friction": model.geom(ground.FLOOR).friction[0],
        "start_height": rig.standing_height,
        "foot_bodies": [model.body(foot.body).name for foot in rig.feet],
        "foot_offsets": [foot.offset for foot in rig.feet],
        "joint_names": rig.joints,
        "standing_pose": rig.standing_pose,
        "action_scale": action_scale,
        "joint_target": "standing_pose + action_scale * action",
        "last_action": "the policy's latest output as it was sent, before any delay, and 0 at the start",
        "history_order": "the newest observation comes first, and the first one fills the history",
        "kp": [motor.kp for motor in rig.motors],
        "kv": [motor.kv for motor in rig.motors],
        "torque_limit": [motor.torque for motor in rig.motors],
        "armature": model.dof_armature[6:],
    }
