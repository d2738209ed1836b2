"""A command is what the robot is asked to do, such as to move at a velocity or to follow a clip.

It also says where episodes start. A velocity command changes now and then, and has a clock that tells each foot when to
swing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpstrain.config.task_options import RIDGES, RobotOptions, VelocityOptions
from mpstrain.env import Mirror
from mpstrain.episodic import Episodic
from mpstrain.robots import rotations, terrain
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, refusal
from mpstrain.robots.terms import Command
from mpstrain.robots.world import Constants, World

_JOINT_JITTER = 0.02
# Among bumps an episode starts within the first distance of the middle. Any ends at the second from the terrain's edge.
_ROUGH_START, _MARGIN = 4.0, 1.0
# A robot goes up a level if it makes the larger share of the way that it was told to, and down under the smaller.
_POOR, _GOOD = 0.5, 0.7


class Start(NamedTuple):
    """Holds a start for every environment."""

    qpos: Tensor
    qvel: Tensor
    # These are the first values of the command's entries in the episodes' state.
    state: dict[str, Tensor]


class TaskCommand(ABC):
    """A command keeps what changes in the episodes' state, which checkpoints hold."""

    @abstractmethod
    def start(self) -> Start: ...

    @abstractmethod
    def advance(self) -> None:
        """Moves on by one control step, before the terms judge that step."""

    @abstractmethod
    def is_over(self, world: World, timed_out: Tensor) -> Tensor:
        """Returns where the episode is cut off."""

    @abstractmethod
    def conclude(self, world: World) -> dict[str, Tensor]:
        """Ends a step that the terms have judged, before the robot observes. Returns its metrics."""

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """Returns what a controller needs to know of the command, for `policy.json`."""

    @abstractmethod
    def pose_at_no_action(self) -> Tensor:
        """Returns the joints' targets from which the action that reaches the motors in this step is counted."""

    def give_way_to(self, own: Sequence[Command]) -> None:  # noqa: B027
        """Stops drawing what one of the user's commands draws."""

    def clock_mirror(self) -> Mirror | None:
        """Returns the mirror of the gait's clock, if the command has a gait that looks the same in a mirror."""
        return None

    def begin_evaluation(self) -> int | None:
        """From now on, episodes are played to judge a policy. Returns their most steps, if they do not time out."""
        return None


class CommandKind(NamedTuple):
    options: type[RobotOptions]
    build: Callable[[Episodic, Constants, Any], TaskCommand]
    # This is the `EnvSpec.score` of such a task.
    score: Mapping[str, float]


class VelocityCommand(TaskCommand):
    def __init__(self, episodes: Episodic, constants: Constants, options: VelocityOptions) -> None:
        self._episodes, self._constants, self._options = episodes, constants, options
        robot_model, commands = constants.robot_model, options.commands
        low, high = constants.tensor([commands.vx, commands.vy, commands.yaw_rate]).T
        self._middle, self._reach = (low + high) / 2, (high - low) / 2
        self._offsets = list(options.gait.offsets or _alternating(robot_model))
        if len(self._offsets) != len(robot_model.feet):
            raise refusal(
                f"env.gait.offsets has {len(self._offsets)} numbers. Give one for each of {robot_model.robot.feet}."
            )
        self._phase_shifts = constants.tensor([1 + 2 * offset for offset in self._offsets])
        episodes.state |= {"command": episodes.zeros(3), "phase": episodes.zeros(len(robot_model.feet))}
        self._changes = bool(commands.seconds)
        if commands.seconds:
            episodes.state["command_ends"] = episodes.zeros()
        self._curriculum = TerrainCurriculum(episodes, constants, options) if options.terrain in RIDGES else None

    def start(self) -> Start:
        episodes, constants = self._episodes, self._constants
        facing = rotations.about_vertical(math.pi * episodes.uniform())
        jitter = constants.as_qpos(_JOINT_JITTER * episodes.uniform(len(constants.standing_pose)))
        state = self._draw(0.0)
        state["phase"] = (episodes.uniform(1) + self._phase_shifts) % 2 - 1
        quat = facing if constants.upright is None else rotations.multiply(facing, constants.upright)
        qpos = torch.cat((self._start_position(facing), quat, (constants.standing_qpos + jitter)[:, 7:]), dim=1)
        return Start(qpos, episodes.zeros(constants.nv), state)

    def give_way_to(self, own: Sequence[Command]) -> None:
        self._changes &= all(command.name != "command" for command in own)

    def begin_evaluation(self) -> None:
        if self._curriculum:
            self._curriculum.is_on = False

    def pose_at_no_action(self) -> Tensor:
        return self._constants.standing_pose

    def advance(self) -> None:
        phase = self._episodes.state["phase"]
        phase.copy_((phase + (1 + 2 * self._options.gait.hz / CONTROL_HZ)) % 2 - 1)

    def is_over(self, world: World, timed_out: Tensor) -> Tensor:
        if self._options.terrain == "flat":
            return timed_out
        # A course has only the floor beyond its two ends.
        bounded = world.base_position[:, 1:2] if self._curriculum else world.base_position[:, :2]
        return timed_out | (bounded.abs().amax(dim=1) > terrain.REACH - _MARGIN)

    def conclude(self, world: World) -> dict[str, Tensor]:
        metrics = self._curriculum.advance(world) if self._curriculum else {}
        if self._changes:
            state = self._episodes.state
            due = state["age"] >= state["command_ends"]
            if not due.is_cpu or due.any():
                self._episodes.set_state_where(due, **self._draw(state["age"]))
        return metrics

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
        twins = self._constants.robot_model.foot_mirror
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
        position, robot_model = self._episodes.zeros(3), self._constants.robot_model
        if self._options.terrain == "rough":
            position[:, :2] = _ROUGH_START * self._episodes.uniform(2)
        if self._curriculum:
            position[:, 0] = self._curriculum.start()
        if robot_model.height_map is not None:
            beneath = position[:, None] + rotations.rotate(facing[:, None], self._constants.stances)
            position[:, 2] = torch.as_tensor(self._constants.ground_height(beneath)).amax(dim=1)
        position[:, 2] += robot_model.standing_height
        if self._constants.center is not None:
            position[:, :2] += rotations.rotate(facing, self._constants.standing_qpos[:3])[:, :2]
        return position


class TerrainCurriculum:
    """Gives each environment a level of the course. While it is off, each episode draws one."""

    def __init__(self, episodes: Episodic, constants: Constants, options: VelocityOptions) -> None:
        self._episodes, self.is_on = episodes, options.terrain_curriculum
        self._starts = constants.tensor(terrain.starts(options))
        # The second holds the sums, over the episode, of the velocity times the command and of the command's square.
        episodes.state |= {"terrain level": episodes.zeros().long(), "terrain progress": episodes.zeros(2)}

    def start(self) -> Tensor:
        """Returns the x at which each environment's next episode starts."""
        levels, places = self._starts.shape
        level = self._episodes.state["terrain level"] if self.is_on else self._draw(levels)
        return self._starts[level, self._draw(places)]

    def advance(self, world: World) -> dict[str, Tensor]:
        if not self.is_on:
            return {}
        level, progress = world.state["terrain level"], world.state["terrain progress"]
        wanted, ended = world.command[:, :2], world.terminated | world.truncated
        gained = torch.stack((world.base_linear_velocity[:, :2] * wanted, wanted.square()), dim=1).sum(dim=2)
        total = progress + gained.nan_to_num(0, 0, 0)
        made, asked = total.unbind(dim=1)
        moved = torch.where(world.terminated | (made < _POOR * asked), -1, made > _GOOD * asked) + level
        # A robot that has mastered the last level takes any, so that it forgets none.
        moved = torch.where(moved < terrain.LEVELS, moved.clamp(min=0), self._draw(terrain.LEVELS))
        level.copy_(torch.where(ended, moved, level))
        progress.copy_(total * ~ended[:, None])
        return {"curriculum/terrain_level": level.float()}

    def _draw(self, choices: int) -> Tensor:
        return (self._episodes.uniform().abs() * choices).long() % choices


def _alternating(robot_model: RobotModel) -> list[float]:
    """Puts each foot half a cycle after the one before it and the one beside it: a walk on two legs, a trot on four."""
    stances = [foot.stance for foot in robot_model.feet]
    turns = [
        int(y < 0) + sum(other_x > x for other_x, other_y, _ in stances if (other_y < 0) == (y < 0))
        for x, y, _ in stances
    ]
    return [float(turn % 2 / 2) for turn in turns]
