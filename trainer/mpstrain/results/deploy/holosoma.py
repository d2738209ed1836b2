"""Writes a policy for the walking G1 of `holosoma-inference`, and runs one as that does."""

import collections
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from mpstrain.results.deploy.adapter import Sensed, Slot, Wiring, refusal
from mpstrain.results.deploy.controller import Vector, matrix, open_network
from mpstrain.results.deploy.tracking import Clip, is_tracking
from mpstrain.robots.g1 import G1

NAME = "holosoma"
MODEL, PARAMETERS = "policy.onnx", "run.sh"

# These are the values of its preset g1-29dof-loco. It sorts the terms by name, and each has a size and a scale.
_TERMS = {
    "actions": (29, 1.0),
    "base_ang_vel": (3, 0.25),
    "command_ang_vel": (1, 1.0),
    "command_lin_vel": (2, 1.0),
    "cos_phase": (2, 1.0),
    "dof_pos": (29, 1.0),
    "dof_vel": (29, 0.05),
    "projected_gravity": (3, 1.0),
    "sin_phase": (2, 1.0),
}
_POSE = (*(-0.312, 0, 0, 0.669, -0.363, 0) * 2, 0, 0, 0, 0.2, 0.2, 0, 0.6, 0, 0, 0, 0.2, -0.2, 0, 0.6, 0, 0, 0)
_ACTION_SCALE, _MOTORS = 0.25, list(G1.joints or ())

_PERIOD, _HISTORY = "--task.gait-period", "--observation.history-length-dict.actor-obs"
_SCRIPT = """#!/bin/sh
# Runs this policy in holosoma-inference. It needs these two values, and your own arguments go after them.
exec python -m holosoma_inference.run_policy inference:g1-29dof-loco \\
    --task.model-path "$(dirname "$0")/{model}" \\
    {period} \\
    {history} \\
    "$@"
"""


def motors_of(facts: Mapping[str, Any], given: Sequence[str] | None) -> list[str]:
    if given is not None:
        raise refusal(f"{NAME} has its own order of motors. Remove --motors.")
    if is_tracking(facts) or sorted(facts["joint_names"]) != sorted(_MOTORS):
        raise refusal(f"the export for {NAME} is for a walking G1 with 29 joints, and this is none. Try --for unitree.")
    return _MOTORS


def wiring(facts: Mapping[str, Any]) -> Wiring:
    slots = [Slot(name, size, facts["history"]) for name, (size, _) in _TERMS.items()]
    return Wiring(("actor_obs", "action"), slots, _read, _MOTORS, _POSE, _ACTION_SCALE)


def _read(scaled: Mapping[str, Tensor]) -> Sensed:
    # At the start it pads its history with zeros. The policy has learned to see the first step there.
    gravity = scaled["projected_gravity"]
    oldest = ((gravity.abs().sum(dim=1) > 0).sum() - 1).clamp(min=0)
    rows = torch.minimum(torch.arange(len(gravity)), oldest)
    terms = {name: scaled[name].index_select(0, rows) / scale for name, (_, scale) in _TERMS.items()}
    command = torch.cat((terms["command_lin_vel"], terms["command_ang_vel"]), dim=1)
    clock = torch.cat((terms["sin_phase"][:, :1], terms["cos_phase"][:, :1]), dim=1)
    gyro, gravity, offsets, speeds = (terms[n] for n in ("base_ang_vel", "projected_gravity", "dof_pos", "dof_vel"))
    return Sensed(gyro, gravity, offsets, speeds, terms["actions"], (command, clock))


def metadata(facts: Mapping[str, Any]) -> dict[str, object]:
    order = [facts["joint_names"].index(name) for name in _MOTORS]
    return {theirs: [facts[ours][at] for at in order] for theirs, ours in (("kp", "kp"), ("kd", "kv"))}


def files(facts: Mapping[str, Any], clips: Sequence[Clip]) -> dict[str, bytes]:
    period, history = f"{_PERIOD} {1 / facts['gait_hz']:.6f}", f"{_HISTORY} {facts['history']:d}"
    return {PARAMETERS: _SCRIPT.format(model=MODEL, period=period, history=history).encode()}


def clips_in(folder: Path, facts: Mapping[str, Any]) -> list[Clip]:
    return []


class Client:
    """Does what holosoma does with a folder's script and model."""

    def __init__(self, folder: Path, facts: Mapping[str, Any], model: mujoco.MjModel, clip: Clip | None = None) -> None:
        self._network = open_network(folder / MODEL)
        options = dict(re.findall(r"(--\S+)[ =]([\d.]+)", (folder / PARAMETERS).read_text(errors="replace")))
        self._phase_step = 2 * np.pi / (facts["control_hz"] * float(options[_PERIOD]))
        self._to_theirs = [facts["joint_names"].index(name) for name in _MOTORS]
        self._to_ours = np.argsort(self._to_theirs)
        gains = self._network.get_modelmeta().custom_metadata_map
        self.kp, self.kv = (np.array(json.loads(gains[name]))[self._to_ours] for name in ("kp", "kd"))
        self.start_pose = np.array(_POSE)[self._to_ours]
        self._output, self._steps = np.zeros(len(_MOTORS)), 0
        steps = int(options[_HISTORY])
        self._histories = {
            name: collections.deque(np.zeros((steps, size)), steps) for name, (size, _) in _TERMS.items()
        }

    def step(self, command: Vector, gyro: Vector, orientation: Vector, angles: Vector, speeds: Vector) -> Vector:
        is_standing = max(np.linalg.norm(command[:2]), abs(command[2])) < 0.01
        phases = np.full(2, np.pi) if is_standing else self._steps * self._phase_step + np.array([0, np.pi])
        self._steps = 0 if is_standing else self._steps + 1
        terms = {
            "actions": self._output,
            "base_ang_vel": gyro,
            "command_ang_vel": command[2:],
            "command_lin_vel": command[:2],
            "cos_phase": np.cos(phases),
            "dof_pos": angles[self._to_theirs] - _POSE,
            "dof_vel": speeds[self._to_theirs],
            "projected_gravity": -matrix(orientation)[2],
            "sin_phase": np.sin(phases),
        }
        for name, history in self._histories.items():
            history.append(terms[name] * _TERMS[name][1])
        flat = np.concatenate([value for history in self._histories.values() for value in history], dtype=np.float32)
        self._output = self._network.run(None, {"actor_obs": flat[None]})[0][0]
        targets: Vector = (_ACTION_SCALE * self._output + _POSE)[self._to_ours]
        return targets
