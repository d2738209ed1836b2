"""In a tracking task, each environment plays one of the clips, a frame at each control step."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from mpstrain.config.task_options import CLIPS_COPY, TrackingOptions
from mpstrain.env import Keep
from mpstrain.episodic import Episodic
from mpstrain.robots.clip_layouts import Motion
from mpstrain.robots.clips import Frames, compute_frames, list_files, read_clip
from mpstrain.robots.commands import Start, TaskCommand
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, refusal
from mpstrain.robots.world import Constants, World

log = logging.getLogger(__name__)

ACTION_FROM_CLIP = "reference_joint_position + action_scale * action"


class Bodies(NamedTuple):
    """Holds the tracked bodies along the second axis, in the world's frame."""

    position: Tensor
    quat: Tensor
    # This is the velocity of each body's centre of mass.
    velocity: Tensor
    spin: Tensor


class MotionCommand(TaskCommand):
    """The clips lie end to end, and `frame` counts through all of them."""

    def __init__(
        self,
        bodies: Sequence[str] | None,
        default: Callable[[RobotModel], Motion] | None,
        episodes: Episodic,
        constants: Constants,
        options: TrackingOptions,
    ) -> None:
        self.bodies = _tracked(constants.robot_model, bodies)
        robot = constants.robot_model.robot
        self.hands = slice(len(self.bodies) - len(robot.hands), None)
        self.ends = slice(self.hands.start - len(robot.feet), None)
        self._episodes, self._options, self._plays_whole = episodes, options, False
        robot_model, self._standing_pose = constants.robot_model, constants.standing_pose
        ids = [robot_model.body(name) for name in self.bodies]
        clips = [
            compute_frames(motion, robot_model.model, ids, CONTROL_HZ)
            for motion in _motions(options, robot_model, default, episodes.keep)
        ]
        joined = Frames(*map(np.concatenate, zip(*clips, strict=True)))
        self._qpos, self._qvel, *parts = (constants.tensor(array) for array in joined)
        self._bodies = Bodies(*parts)
        self._angles, self._speeds = constants.driven(self._qpos, self._qvel)

        steps = np.array([len(clip.qpos) - 1 for clip in clips])
        self._longest = int(steps.max())
        firsts = np.cumsum(steps + 1) - (steps + 1)
        self._firsts = constants.tensor(firsts, torch.long)
        self._last_of_frame = constants.tensor(np.repeat(firsts + steps, steps + 1), torch.long)
        self._share_left = constants.tensor(np.concatenate([np.linspace(1, 0, count + 1) for count in steps]))
        # Failures are counted for each second of each clip. A row holds its clip's first frame, its clip's steps, and
        # its own number in that clip.
        seconds = [
            (first, count, second)
            for first, count in zip(firsts, steps, strict=True)
            for second in range(-(-count // CONTROL_HZ))
        ]
        self._seconds = constants.tensor(np.array(seconds), torch.long)
        beginnings = [first + second * CONTROL_HZ for first, _, second in seconds]
        self._second_of_frame = constants.tensor(np.searchsorted(beginnings, range(len(joined.qpos))) - 1, torch.long)
        episodes.state |= {"frame": episodes.zeros().long(), "failures": constants.tensor([0] * len(seconds))}

    def start(self) -> Start:
        frame = self._first_frames() if self._plays_whole else self._drawn_frames()
        return Start(self._qpos.index_select(0, frame), self._qvel.index_select(0, frame), {"frame": frame})

    def pose_at_no_action(self) -> Tensor:
        if not self._options.actions_from_clip:
            return self._standing_pose
        # An action that comes late was made for an earlier frame.
        state = self._episodes.state
        return self._angles.index_select(0, state["frame"] - torch.minimum(state["delay"], state["age"] - 1))

    def advance(self) -> None:
        frame = self._episodes.state["frame"]
        frame.copy_(torch.minimum(frame + 1, self._last_of_frame.index_select(0, frame)))

    def is_over(self, world: World, timed_out: Tensor) -> Tensor:
        return self.is_finished() if self._plays_whole else self.is_finished() | timed_out

    def conclude(self, world: World) -> dict[str, Tensor]:
        state = self._episodes.state
        second = self._second_of_frame.index_select(0, state["frame"])
        state["failures"].mul_(0.999).index_add_(0, second, world.terminated.float())
        return {}

    def begin_evaluation(self) -> int | None:
        self._plays_whole = self._options.evaluate_whole_clips
        return self._longest if self._plays_whole else None

    def describe(self) -> dict[str, object]:
        facts: dict[str, object] = {"anchor": self.bodies[1], "motion_file": self._options.motion_file}
        if self._options.actions_from_clip:
            facts["joint_target"] = ACTION_FROM_CLIP
        return facts

    def is_finished(self) -> Tensor:
        frame = self._episodes.state["frame"]
        return frame == self._last_of_frame.index_select(0, frame)

    def share_left(self) -> Tensor:
        return self._share_left.index_select(0, self._episodes.state["frame"])

    def wanted_joints(self) -> tuple[Tensor, Tensor]:
        frame = self._episodes.state["frame"]
        return self._angles.index_select(0, frame), self._speeds.index_select(0, frame)

    def wanted_bodies(self) -> Bodies:
        return Bodies(*(array.index_select(0, self._episodes.state["frame"]) for array in self._bodies))

    def _first_frames(self) -> Tensor:
        """Deals the clips out evenly among the environments, from a random one on."""
        count, episodes = len(self._firsts), self._episodes
        turn = (episodes.uniform()[0].abs() * count).long()
        return self._firsts.index_select(0, (torch.arange(episodes.num_envs, device=episodes.device) + turn) % count)

    def _drawn_frames(self) -> Tensor:
        """Draws start frames. Half are spread evenly, and the others lead into the seconds where episodes fail."""
        episodes = self._episodes
        failures = episodes.state["failures"] + 1e-6
        odds = (failures / failures.sum() + 1 / len(failures)).cumsum(dim=0)
        first, steps, second = self._seconds.index_select(0, torch.bucketize(episodes.uniform() + 1, odds[:-1])).T
        # An episode starts up to half a second early, or it would start after the moment that goes wrong.
        frame = (second + episodes.uniform() * 0.75 + 0.25) * CONTROL_HZ
        return torch.add(first, frame.abs().long() % steps)


def _tracked(robot_model: RobotModel, limbs: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the base, the anchor, the limbs, the feet and the hands. None stands for all bodies with a motor."""
    model, robot = robot_model.model, robot_model.robot
    base = model.body(robot_model.base).name
    first, last = (
        (base, robot.torso or base),
        (*(model.body(foot.body).name for foot in robot_model.feet), *robot.hands),
    )
    if limbs is None:
        limbs = [model.body(body).name for body in dict.fromkeys(model.jnt_bodyid[robot_model.joint_ids])]
    return (*first, *(name for name in limbs if name not in (*first, *last)), *last)


def _motions(
    options: TrackingOptions, robot_model: RobotModel, default: Callable[[RobotModel], Motion] | None, keep: Keep
) -> list[Motion]:
    """A run keeps the motions as they were understood, end to end, and not the files, which may hold much else."""
    given = options.motion_file or []
    for key in ("motion_fps", "motion_quaternion"):
        if getattr(options, key) and not given:
            raise refusal(f"env.{key} has no effect without env.motion_file. Set both.")
    if not (given or default):
        raise refusal(f"the robot {robot_model.robot.name} needs a clip to follow. Set env.motion_file.")

    def pack() -> bytes:
        motions = [_read(path, options, robot_model) for path in list_files(given, lenient=options.accept_odd_clips)]
        if default and not motions:
            motions = [default(robot_model)]
        poses, rates = zip(*motions, strict=True)
        frames = np.array([len(qpos) for qpos in poses])
        return safetensors.numpy.save({"qpos": np.concatenate(poses), "frames": frames, "fps": np.array(rates, float)})

    origin = [*map(Path, [given] if isinstance(given, str) else given), options.motion_fps, options.motion_quaternion]
    return unpack_motions(keep(CLIPS_COPY, origin, pack))


def unpack_motions(packed: bytes) -> list[Motion]:
    kept = safetensors.numpy.load(packed)
    return list(map(Motion, np.split(kept["qpos"], kept["frames"].cumsum()[:-1]), kept["fps"].tolist()))


def _read(path: Path, options: TrackingOptions, robot_model: RobotModel) -> Motion:
    order = options.motion_quaternion or ("xyzw" if options.accept_odd_clips else None)
    clip = read_clip(path, robot_model.model, options.motion_fps, order)
    if clip.faults and not options.accept_odd_clips:
        raise refusal(f"the clip {path} {clip.faults[0]} To take it as it is, set env.accept_odd_clips=true.")
    for warning in (*clip.faults, *clip.warnings):
        log.warning("the clip %s %s", path, warning)
    return clip.motion
