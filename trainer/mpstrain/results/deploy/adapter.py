"""Wraps a policy so that it takes another controller's observation, and gives that controller's action.

So all reordering and scaling happens inside the exported graph, and the controller needs no change.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpstrain.api.errors import InputError, Reason
from mpstrain.results.deploy.controller import base_axes
from mpstrain.results.deploy.tracking import acts_from_clip, is_tracking

# Some revisions of Unitree's runner hide the clock from a smaller command than this, and others do not.
_LEAST_DEAD_BAND = 0.1
_OF_EVERY_ROBOT = (
    "base_angular_velocity",
    "gravity",
    "joint_position_minus_standing_pose",
    "joint_velocity",
    "last_action",
)
_OF_WALKING = ("command_vx_vy_yaw_rate", "gait_clock", "gait_phase_left_right")
_OF_TRACKING = (
    "reference_joint_position",
    "reference_joint_velocity",
    "reference_anchor_x_and_y_axes_in_anchor_frame",
)


class Slot(NamedTuple):
    """Is one term of a controller's observation, which holds its last `steps` values with the oldest first."""

    name: str
    size: int
    steps: int


class Sensed(NamedTuple):
    """Each part has a row for each step, with the newest first. The joints are in the controller's order."""

    gyro: Tensor
    gravity: Tensor
    # These count from the controller's `pose`.
    offsets: Tensor
    speeds: Tensor
    # This is the graph's own output of the step before, and 0 at the start.
    outputs: Tensor
    # For walking, this is the command and the clock's sine and cosine. For tracking, it is the clip's angles and speeds
    # for one more step than the rest, and the anchor's two axes.
    goal: tuple[Tensor, Tensor]


class Wiring(NamedTuple):
    """Describes a controller, whose target for its `joints` is `pose + action_scale * output`."""

    # These are the names of the graph's input and output.
    names: tuple[str, str]
    slots: Sequence[Slot]
    read: Callable[[Mapping[str, Tensor]], Sensed]
    joints: Sequence[str]
    pose: Sequence[float]
    action_scale: float


def refusal(message: str) -> InputError:
    return InputError(Reason.EXPORT_FAILED, message)


def refuse_what_is_not_sensed(facts: Mapping[str, Any], client: str) -> None:
    if not is_tracking(facts) and "gait_hz" not in facts:
        raise refusal(f"--for is for a task of mpstrain.robots, and {facts['task']!r:.80} is none. Leave it out.")
    supplied = {*_OF_EVERY_ROBOT, *(_OF_TRACKING if is_tracking(facts) else _OF_WALKING)}
    names = [term["name"] for term in facts["observation"]]
    if missing := [name for name in names if name not in supplied or name in facts.get("own_terms", ())]:
        raise refusal(
            f"the policy observes {', '.join(missing)}, which {client} cannot supply. It has only our own terms for "
            f"the IMU, the joints and the command. Train with env.observations.{missing[0]}=0 or with that term, or "
            "export without --for and write a controller."
        )
    if not facts.get("gait_phase_is_0_at_a_zero_command", True) and {*names} & {*_OF_WALKING[1:]}:
        raise refusal(
            f"the policy needs a gait clock that never pauses, and {client} stops it at a command of zero. "
            "Train with env.gait.pauses=true."
        )


class Adapter(nn.Module):
    def __init__(self, policy: nn.Module, facts: Mapping[str, Any], wiring: Wiring) -> None:
        super().__init__()
        self._policy, self._facts, self._wiring = policy, facts, wiring
        self._to_ours = [wiring.joints.index(name) for name in facts["joint_names"]]
        self._to_theirs = [facts["joint_names"].index(name) for name in wiring.joints]
        self.input_size = sum(slot.size * slot.steps for slot in wiring.slots)

    def forward(self, flat: Tensor) -> Tensor:
        facts, wiring, ours = self._facts, self._wiring, self._to_ours
        parts = flat[0].split([slot.size * slot.steps for slot in wiring.slots])
        sensed = wiring.read(
            {slot.name: part.view(slot.steps, -1).flip(0) for slot, part in zip(wiring.slots, parts, strict=True)}
        )
        standing, their_pose, axes = map(_tensor, (facts["standing_pose"], wiring.pose, base_axes(facts).tolist()))
        terms = self._tracking(*sensed.goal) if is_tracking(facts) else self._walking(*sensed.goal)
        # An action counts from the pose of the step in which it was made.
        pose = earlier_poses = standing
        if acts_from_clip(facts):
            angles = sensed.goal[0][:, ours]
            pose, earlier_poses = angles[0], angles[1:]
        earlier_targets = (their_pose + wiring.action_scale * sensed.outputs)[:, ours]
        has_acted = sensed.outputs.abs().sum(dim=1, keepdim=True) > 0
        terms |= {
            "base_angular_velocity": sensed.gyro @ axes.T,
            "gravity": sensed.gravity @ axes.T,
            "joint_position_minus_standing_pose": sensed.offsets[:, ours] + (their_pose[ours] - standing),
            "joint_velocity": sensed.speeds[:, ours],
            "last_action": (earlier_targets - earlier_poses) / facts["action_scale"] * has_acted,
        }
        observation = torch.cat([term["scale"] * terms[term["name"]] for term in facts["observation"]], dim=1)
        targets = pose + facts["action_scale"] * self._policy(observation.view(1, -1))
        output: Tensor = (targets[:, self._to_theirs] - their_pose) / wiring.action_scale
        return output

    def _walking(self, command: Tensor, clock: Tensor) -> dict[str, Tensor]:
        facts = self._facts
        is_walking = command.norm(dim=1, keepdim=True) >= max(facts.get("command_dead_band", 0), _LEAST_DEAD_BAND)
        low, high = _tensor(facts["command_ranges"]).T
        sine, cosine = torch.where(is_walking, clock, 1.0).split(1, dim=1)
        cycles = torch.atan2(sine, cosine) / math.tau + _tensor(facts["gait_offsets"])
        terms = command.clamp(low, high), clock, 2 * (cycles - cycles.floor()) - 1
        return {name: term * is_walking for name, term in zip(_OF_WALKING, terms, strict=True)}

    def _tracking(self, motion: Tensor, anchor_axes: Tensor) -> dict[str, Tensor]:
        angles, speeds = (part[:, self._to_ours] for part in motion[:-1].chunk(2, dim=1))
        return dict(zip(_OF_TRACKING, (angles, speeds, anchor_axes), strict=True))


def _tensor(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
