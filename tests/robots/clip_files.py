"""Writes one made-up motion of the G1 in each layout that people have."""

import mujoco
import numpy as np

from mpstrain.robots import G1
from tests.robots import placed
from tests.robots.placed import STANDING, X, Z, rotation

# Column k of an Isaac Lab clip holds the joint that MuJoCo has at this index.
ISAAC_JOINTS = [
    0,
    6,
    12,
    1,
    7,
    13,
    2,
    8,
    14,
    3,
    9,
    15,
    22,
    4,
    10,
    16,
    23,
    5,
    11,
    17,
    24,
    18,
    25,
    19,
    26,
    20,
    27,
    21,
    28,
]
MODEL = placed.plain_model()
BODIES = [MODEL.body(index).name for index in range(MODEL.nbody)]
SPIN = np.array([0, 0, 2.0])


def state(time):
    """qpos and qvel. It walks on the floor and leans as it turns, so its spin differs between the two frames."""
    orientation, beats = rotation(Z, 1 + SPIN[2] * time) @ rotation(X, 0.5), 3 * time + np.arange(29)
    qpos = placed.qpos_of((0.5 * time, 1, 0.73), orientation, STANDING + 0.15 * np.sin(beats))
    return qpos, np.concatenate(((0.5, 0, 0), orientation.T @ SPIN, 0.45 * np.cos(beats)))


def poses(fps):
    return np.array([state(frame / fps)[0] for frame in range(fps + 1)])


def unilab(fps=50, at=mujoco.mjtObj.mjOBJ_BODY):
    """No names, and every body in the model's order with the world first."""
    frames = []
    for frame in range(fps + 1):
        data, twists = placed.plain_data(MODEL, *state(frame / fps)), np.zeros((MODEL.nbody, 6))
        for body, twist in enumerate(twists):
            mujoco.mj_objectVelocity(MODEL, data, at, body, twist, 0)
        frames.append((data.qpos[7:], data.qvel[6:], data.xpos, data.xquat, twists[:, 3:], twists[:, :3]))
    names = ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w")
    return {name: np.float32(column) for name, column in zip(names, zip(*frames, strict=True), strict=True)} | {
        "fps": np.array([fps])
    }


def with_columns(arrays, bodies, joints=slice(None)):
    return arrays | {name: a[:, bodies if "body" in name else joints] for name, a in arrays.items() if name != "fps"}


def wrong_spin():
    arrays = unilab()
    for quats, spins in zip(arrays["body_quat_w"], arrays["body_ang_vel_w"], strict=True):
        spins[1:] = spins[1:] @ placed.matrix_of(np.float64(quats[1])).T
    return arrays


def zero_velocity():
    return {name: 0 * array if "vel" in name else array for name, array in unilab().items()}


def mjlab():
    return with_columns(unilab(at=mujoco.mjtObj.mjOBJ_XBODY), slice(1, None)) | {"fps": np.array([50.0])}


def beyondmimic(hands=()):
    return with_columns(unilab(), [1, *(joint + 2 for joint in ISAAC_JOINTS), *hands], ISAAC_JOINTS)


def amp(bodies=range(1, 31)):
    arrays = with_columns(unilab(60), list(bodies), ISAAC_JOINTS)
    names = {"dof_positions": "joint_pos", "body_positions": "body_pos_w", "body_rotations": "body_quat_w"}
    return {theirs: arrays[ours] for theirs, ours in names.items()} | {
        "fps": 60,
        "dof_names": [G1.joints[joint] for joint in ISAAC_JOINTS],
        "body_names": [BODIES[body] for body in bodies],
    }


def lafan1(fps=30):
    return poses(fps)[:, [0, 1, 2, 4, 5, 6, 3, *range(7, 36)]]


def gmr():
    rows = lafan1()
    return {"fps": 30.0, "root_pos": rows[:, :3], "root_rot": rows[:, 3:7], "dof_pos": rows[:, 7:], "links": None}


def save(folder, made, name="clip"):
    if isinstance(made, dict):
        np.savez(path := folder / f"{name}.npz", **{key: array for key, array in made.items() if array is not None})
    else:
        np.savetxt(path := folder / f"{name}.csv", made, "%.6f", ",", "\r\n")
    return path
