"""The goal of a velocity task: a command that changes now and then, and a clock that tells each foot when to swing."""

import math

import torch
from torch import Tensor

from mpstrain.contract.config.task_options import VelocityOptions
from mpstrain.env import Mirror
from mpstrain.execution.episodes import Episodic
from mpstrain.robots import ground, rotations
from mpstrain.robots.goal import Goal, Start
from mpstrain.robots.rig import Rig
from mpstrain.robots.robot import CONTROL_HZ, refusal
from mpstrain.robots.world import Constants, World

_JOINT_JITTER = 0.02
# On rough terrain an episode starts within the first distance of the middle, and ends at the second from the edge.
_ROUGH_START, _ROUGH_MARGIN = 4.0, 1.0


class Commands(Goal):
    def __init__(self, episodes: Episodic, constants: Constants, options: VelocityOptions) -> None:
        self._episodes, self._constants, self._options = episodes, constants, options
        rig, commands = constants.rig, options.commands
        low, high = constants.tensor([commands.vx, commands.vy, commands.yaw_rate]).T
        self._middle, self._reach = (low + high) / 2, (high - low) / 2
        self._offsets = list(options.gait.offsets or _alternating(rig))
        if len(self._offsets) != len(rig.feet):
            raise refusal(f"env.gait.offsets has {len(self._offsets)} numbers. Give one for each of {rig.robot.feet}.")
        self._phase_shifts = constants.tensor([1 + 2 * offset for offset in self._offsets])
        self._stances = constants.tensor([[0, 0, 0], *(foot.stance.tolist() for foot in rig.feet)])
        episodes.state |= {"command": episodes.zeros(3), "phase": episodes.zeros(len(rig.feet))}
        if commands.seconds:
            episodes.state["command_ends"] = episodes.zeros()

    def start(self) -> Start:
        episodes, rig = self._episodes, self._constants.rig
        facing = rotations.about_vertical(math.pi * episodes.uniform())
        joints = self._constants.standing_pose + _JOINT_JITTER * episodes.uniform(len(rig.joints))
        state = self._draw(0.0)
        state["phase"] = (episodes.uniform(1) + self._phase_shifts) % 2 - 1
        qpos = torch.cat((self._start_position(facing), facing, joints), dim=1)
        return Start(qpos, episodes.zeros(6 + len(rig.joints)), state)

    def pose_at_no_action(self) -> Tensor:
        return self._constants.standing_pose

    def advance(self) -> None:
        phase = self._episodes.state["phase"]
        phase.copy_((phase + (1 + 2 * self._options.gait.hz / CONTROL_HZ)) % 2 - 1)

    def is_over(self, world: World, timed_out: Tensor) -> Tensor:
        if self._options.terrain == "flat":
            return timed_out
        return timed_out | (world.base_position[:, :2].abs().amax(dim=1) > ground.ROUGH_REACH - _ROUGH_MARGIN)

    def conclude(self, world: World) -> None:
        if self._options.commands.seconds:
            state = self._episodes.state
            due = state["age"] >= state["command_ends"]
            if not due.is_cpu or due.any():
                self._episodes.set_state_where(due, **self._draw(state["age"]))

    def phase(self) -> Tensor:
        """Returns each foot's place in its cycle, from -1 to 1. A clock that pauses gives 0 at a command of zero."""
        state = self._episodes.state
        if not self._options.gait.pauses:
            return state["phase"]
        return state["phase"] * state["command"].any(dim=1, keepdim=True)

    def clock(self) -> Tensor:
        """Returns the sine and the cosine of one angle, which goes round once in a cycle of the gait."""
        state = self._episodes.state
        angle = math.pi * (state["phase"][:, :1] + (1 - 2 * self._offsets[0]))
        clock = torch.cat((angle.sin(), angle.cos()), dim=1)
        return clock * state["command"].any(dim=1, keepdim=True) if self._options.gait.pauses else clock

    def clock_mirror(self) -> Mirror | None:
        """In a mirror each foot takes its twin's turn. The clock can show that if all twins are equally far apart."""
        twins = self._constants.rig.foot_mirror
        if twins is None:
            return None
        shifts = {round(self._offsets[twin] - own, 6) % 1 for own, twin in zip(self._offsets, twins.index, strict=True)}
        return Mirror([0, 1], [-1, -1]) if shifts == {0.5} else Mirror([0, 1], [1, 1]) if shifts == {0} else None

    def describe(self) -> dict[str, object]:
        gait, commands = self._options.gait, self._options.commands
        return {
            "command_ranges": [commands.vx, commands.vy, commands.yaw_rate],
            "command_dead_band": commands.dead_band,
            "gait_hz": gait.hz,
            "gait_clock": "the sine and the cosine of 2 pi x gait_hz x the seconds since the start",
            "gait_phase": "rises from -1 to 1 in a cycle; the foot swings while it is above 0",
            "gait_offsets": self._offsets,
            "gait_phase_is_0_at_a_zero_command": gait.pauses,
        }

    def _draw(self, age: Tensor | float) -> dict[str, Tensor]:
        episodes, commands = self._episodes, self._options.commands
        # Even draws all but never reach the range's corners, which are the hardest commands to follow.
        place_in_range = (episodes.uniform(3) / (1 - commands.limit_share)).clamp(-1, 1)
        command = self._middle + self._reach * place_in_range
        if commands.zero_share:
            command *= episodes.uniform(3).abs() >= commands.zero_share
        if commands.standing_share:
            command *= episodes.uniform(1).abs() >= commands.standing_share
        if commands.min_speed:
            command[:, :2] *= command[:, :2].norm(dim=1, keepdim=True) >= commands.min_speed
        if commands.dead_band:
            command *= command.norm(dim=1, keepdim=True) >= commands.dead_band
        if not commands.seconds:
            return {"command": command}
        least, most = commands.seconds
        seconds = least + (most - least) * episodes.uniform().abs()
        return {"command": command, "command_ends": age + seconds * CONTROL_HZ}

    def _start_position(self, facing: Tensor) -> Tensor:
        position, rig = self._episodes.zeros(3), self._constants.rig
        if self._options.terrain == "rough":
            position[:, :2] = _ROUGH_START * self._episodes.uniform(2)
        if rig.height_map is not None:
            beneath = position[:, None] + rotations.rotate(facing[:, None], self._stances)
            position[:, 2] = torch.as_tensor(self._constants.ground_height(beneath)).amax(dim=1)
        position[:, 2] += rig.standing_height
        return position


def _alternating(rig: Rig) -> list[float]:
    """Puts each foot half a cycle after the one before it and the one beside it: a walk on two legs, a trot on four."""
    stances = [foot.stance for foot in rig.feet]
    turns = [
        int(y < 0) + sum(other_x > x for other_x, other_y, _ in stances if (other_y < 0) == (y < 0))
        for x, y, _ in stances
    ]
    return [float(turn % 2 / 2) for turn in turns]
