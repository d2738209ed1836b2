"""Writes the folder that the runner in Unitree's unitree_rl_mjlab and unitree_rl_lab loads, and runs one as it does."""

import collections
import io
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch
import yaml
from torch import Tensor

from mpstrain.config.keys import invalid
from mpstrain.results.deploy.adapter import Sensed, Slot, Wiring, refusal
from mpstrain.results.deploy.controller import Vector, matrix, open_network
from mpstrain.results.deploy.tracking import Clip, Kinematics, heading, is_tracking
from mpstrain.robots.g1 import G1
from mpstrain.robots.go1 import GO1

NAME = "Unitree's runner"
MODEL, PARAMETERS = "exported/policy.onnx", "params/deploy.yaml"
_RANGES = ("lin_vel_x", "lin_vel_y", "ang_vel_z")


class _Machine(NamedTuple):
    # These are the joints' names, in the order of the SDK's motors.
    motors: Sequence[str]
    # The runner's state FixStand holds this pose.
    pose: Sequence[float]


_G1 = _Machine(
    G1.joints or (),
    (*(-0.1, 0, 0, 0.3, -0.2, 0) * 2, 0, 0, 0, 0.35, 0.18, 0, 0.87, 0, 0, 0, 0.35, -0.18, 0, 0.87, 0, 0, 0),
)
_GO2 = _Machine(
    [f"{leg}_{joint}_joint" for leg in ("FR", "FL", "RR", "RL") for joint in ("hip", "thigh", "calf")],
    (0, 0.8, -1.5) * 4,
)


def motors_of(facts: Mapping[str, Any], given: Sequence[str] | None) -> list[str]:
    """Returns the joint of each of the SDK's motors. An empty name stands for a motor that the robot lacks."""
    joints = sorted(facts["joint_names"])
    if given is not None and sorted(filter(None, given)) != joints:
        raise refusal(f"--motors must name each of the policy's joints once: {','.join(facts['joint_names'])}.")
    # The Go1 has the Go2's names, and an SDK that the runner does not speak.
    known = [
        machine.motors for machine in (_G1, _GO2) if sorted(machine.motors) == joints and facts["robot"] != GO1.name
    ]
    motors = given or next(iter(known), None)
    if motors is None:
        raise refusal(
            f"we know the order of the motors for the Go2 and the G1 with 29 joints, and {facts['robot']} is neither. "
            f"If {NAME} drives it, give its joints in the SDK's order, as in --motors {','.join(facts['joint_names'])}."
        )
    if is_tracking(facts) and (list(motors) != list(_G1.motors) or facts["anchor"] != G1.torso):
        raise refusal(f"{NAME} follows clips only with the G1, and by its {G1.torso}. Export without --for.")
    return list(motors)


def wiring(facts: Mapping[str, Any]) -> Wiring:
    joints, steps = [name for name in facts["motors"] if name], facts["history"]
    count = len(joints)
    sizes = dict.fromkeys(("base_ang_vel", "projected_gravity"), 3)
    sizes |= dict.fromkeys(("joint_pos_rel", "joint_vel_rel", "last_action"), count)
    slots = [Slot(name, size, steps) for name, size in sizes.items()]
    if is_tracking(facts):
        slots += [Slot("motion_command", 2 * count, steps + 1), Slot("motion_anchor_ori_b", 6, steps)]
    else:
        slots += [Slot("velocity_commands", 3, steps), Slot("gait_phase", 2, steps)]
    pose = _in_order(facts, "standing_pose", joints)
    return Wiring(("obs", "actions"), slots, partial(_read, list(sizes)), joints, pose, facts["action_scale"])


def _read(sensors: Sequence[str], terms: Mapping[str, Tensor]) -> Sensed:
    gyro, gravity, offsets, speeds, outputs = (terms[name] for name in sensors)
    if "gait_phase" in terms:
        return Sensed(gyro, gravity, offsets, speeds, outputs, (terms["velocity_commands"], terms["gait_phase"]))
    # The runner gives the matrix's first two columns row by row, and we give one after the other.
    axes = torch.cat((terms["motion_anchor_ori_b"][:, 0::2], terms["motion_anchor_ori_b"][:, 1::2]), dim=1)
    return Sensed(gyro, gravity, offsets, speeds, outputs, (terms["motion_command"], axes))


def metadata(facts: Mapping[str, Any]) -> dict[str, object]:
    return {}


def files(facts: Mapping[str, Any], clips: Sequence[Clip]) -> dict[str, bytes]:
    wired, motors = wiring(facts), facts["motors"]
    commands, params = {}, {}
    if not is_tracking(facts):
        commands = {"base_velocity": {"ranges": dict(zip(_RANGES, facts["command_ranges"], strict=True))}}
        params = {"gait_phase": {"period": 1 / facts["gait_hz"]}}
    parameters = {
        "joint_ids_map": [motors.index(name) for name in wired.joints],
        "step_dt": 1 / facts["control_hz"],
        # These two alone have an entry for each of the SDK's motors.
        "stiffness": _in_order(facts, "kp", motors),
        "damping": _in_order(facts, "kv", motors),
        "default_joint_pos": list(wired.pose),
        "commands": commands,
        "actions": {
            "JointPositionAction": {
                "clip": None,
                "joint_ids": None,
                "scale": [wired.action_scale] * len(wired.joints),
                "offset": list(wired.pose),
            }
        },
        "observations": {
            name: {"params": params.get(name, {}), "clip": None, "scale": [1.0] * size, "history_length": steps}
            for name, size, steps in wired.slots
        },
    }
    written = {PARAMETERS: yaml.safe_dump(parameters, sort_keys=False, default_flow_style=None, width=120).encode()}
    order = [facts["joint_names"].index(name) for name in wired.joints]
    for number, clip in enumerate(clips, 1):
        written |= {f"params/clip-{number}{end}": data for end, data in _clip_files(clip, order, facts).items()}
    return written


def _clip_files(clip: Clip, order: Sequence[int], facts: Mapping[str, Any]) -> dict[str, bytes]:
    """unitree_rl_mjlab reads the first, which must not be compressed, and unitree_rl_lab reads the second."""
    archive, table = io.BytesIO(), io.BytesIO()
    arrays: dict[str, Any] = {
        "fps": [facts["control_hz"]],
        "body_pos_w": clip.position[:, None],
        "body_quat_w": clip.orientation[:, None],
        "joint_pos": clip.angles[:, order],
        "joint_vel": clip.speeds[:, order],
    }
    arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
    np.savez(archive, **arrays)
    rows = np.hstack((clip.position, np.roll(clip.orientation, -1, axis=1), arrays["joint_pos"]))
    np.savetxt(table, rows, "%.6f", ",")
    return {".npz": archive.getvalue(), ".csv": table.getvalue()}


def _in_order(facts: Mapping[str, Any], fact: str, joints: Sequence[str]) -> list[float]:
    values = dict(zip(facts["joint_names"], facts[fact], strict=True))
    return [values.get(name, 0.0) for name in joints]


def clips_in(folder: Path, facts: Mapping[str, Any]) -> list[Clip]:
    clips, order = [], [facts["motors"].index(name) for name in facts["joint_names"]]
    for file in sorted(folder.glob("params/clip-*.npz"), key=lambda file: (len(file.name), file.name)):
        with np.load(file) as arrays:
            root = (arrays[name][:, 0].astype(float) for name in ("body_pos_w", "body_quat_w"))
            clips.append(Clip(*root, *(arrays[name][:, order].astype(float) for name in ("joint_pos", "joint_vel"))))
    if not clips:
        raise invalid(f"{folder} has lost its params/clip-1.npz. Export it again.")
    return clips


class Client:
    """Does what the runner does with a folder. Only to join it to the simulator does it use the joints' names."""

    def __init__(self, folder: Path, facts: Mapping[str, Any], model: mujoco.MjModel, clip: Clip | None = None) -> None:
        self._network, self._clip = open_network(folder / MODEL), clip
        self._parameters = parameters = yaml.safe_load((folder / PARAMETERS).read_bytes())
        motors, names = facts["motors"], facts["joint_names"]
        self._joints = [names.index(motors[motor]) for motor in parameters["joint_ids_map"]]
        of_joint = [motors.index(name) for name in names]
        self.kp, self.kv = (np.array(parameters[name], float)[of_joint] for name in ("stiffness", "damping"))
        poses = [np.array(known.pose, float)[of_joint] for known in (_G1, _GO2) if list(known.motors) == motors]
        self.start_pose = poses[0] if poses else np.array(facts["standing_pose"])
        self._kinematics = Kinematics(model, facts) if clip else None
        self._output, self._steps, self._turn = np.zeros(len(self._joints)), 0, np.eye(3)
        self._histories: dict[str, collections.deque[Vector]] = {
            name: collections.deque(maxlen=term["history_length"]) for name, term in parameters["observations"].items()
        }

    def step(self, command: Vector, gyro: Vector, orientation: Vector, angles: Vector, speeds: Vector) -> Vector:
        parameters, joints = self._parameters, self._joints
        terms = self._goal(command, orientation, angles) | {
            "base_ang_vel": gyro,
            "projected_gravity": -matrix(orientation)[2],
            "joint_pos_rel": angles[joints] - parameters["default_joint_pos"],
            "joint_vel_rel": speeds[joints],
            "last_action": self._output,
        }
        for name, history in self._histories.items():
            term = parameters["observations"][name]
            value = (terms[name].clip(*term["clip"]) if term["clip"] else terms[name]) * term["scale"]
            history.extend([value] * (1 if history else term["history_length"]))
        flat = np.concatenate([value for history in self._histories.values() for value in history], dtype=np.float32)
        self._output = self._network.run(["actions"], {"obs": flat[None]})[0][0]
        self._steps += 1
        action, targets = parameters["actions"]["JointPositionAction"], np.empty(len(joints))
        wanted = self._output * action["scale"] + action["offset"]
        targets[joints] = wanted.clip(*np.transpose(action["clip"])) if action["clip"] else wanted
        return targets

    def _goal(self, command: Vector, orientation: Vector, angles: Vector) -> dict[str, Vector]:
        parameters = self._parameters
        if not (self._clip and self._kinematics):
            ranges = parameters["commands"]["base_velocity"]["ranges"]
            period = parameters["observations"]["gait_phase"]["params"]["period"]
            angle = 2 * np.pi * self._steps * parameters["step_dt"] / period
            return {
                "velocity_commands": command.clip(-1, 1).clip(*np.transpose([ranges[name] for name in _RANGES])),
                "gait_phase": np.array([np.sin(angle), np.cos(angle)]),
            }
        frame = self._clip.frame(self._steps)
        wanted, found = self._kinematics.anchor_turns(frame, orientation, angles)
        if not self._steps:
            self._turn = heading(found) @ heading(matrix(frame.orientation)).T
        return {
            "motion_command": np.concatenate((frame.angles[self._joints], frame.speeds[self._joints])),
            "motion_anchor_ori_b": (found.T @ self._turn @ wanted)[:, :2].ravel(),
        }
