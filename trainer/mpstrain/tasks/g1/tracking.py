"""In `g1_motion_tracking`, the robot follows a clip with its whole body, wherever on the floor it has drifted."""

from typing import NamedTuple

import torch
from torch import Tensor

from mpstrain.contract.config.task_options import TrackingOptions
from mpstrain.env import Context, Observation, Step
from mpstrain.simulators.base import State
from mpstrain.tasks import rotations
from mpstrain.tasks.g1 import robot
from mpstrain.tasks.g1.base import G1, JOINT_COUNT
from mpstrain.tasks.g1.clips import generate_clip, read_clip

_LINKS = ("hip_roll", "knee", "shoulder_roll", "elbow")
# The order is the root, the anchor, the inner limbs, and then the feet and hands.
BODIES = (
    "pelvis",
    "torso_link",
    *(f"{side}_{link}_link" for side in robot.SIDES for link in _LINKS),
    *robot.FEET,
    *robot.HANDS,
)
_ANCHOR, _ENDS = slice(1, 2), slice(-4, None)
_EPISODE_STEPS = 10 * robot.CONTROL_HZ
_MAX_HEIGHT_ERROR, _MAX_TILT_ERROR = 0.5, 0.8
_OBSERVED = (
    ("reference_joint_position", JOINT_COUNT),
    ("reference_joint_velocity", JOINT_COUNT),
    ("reference_anchor_position_in_anchor_frame", 3),
    ("reference_anchor_x_and_y_axes_in_anchor_frame", 6),
    ("base_linear_velocity", 3),
    ("base_angular_velocity", 3),
    ("joint_position_minus_standing_pose", JOINT_COUNT),
    ("joint_velocity", JOINT_COUNT),
    ("last_action", JOINT_COUNT),
)


class _Pose(NamedTuple):
    joint_pos: Tensor
    joint_vel: Tensor
    position: Tensor
    quat: Tensor
    velocity: Tensor
    spin: Tensor


class Tracking(G1):
    action_scale = 2.0
    observes_bodies = True

    def __init__(self, context: Context, options: TrackingOptions) -> None:
        model = robot.build_model(options.model_file, count_contacts=True)
        file = options.motion_file
        clip = read_clip(file, model, BODIES) if file else generate_clip(model, BODIES)
        super().__init__(context, options, model)
        self.spec = self.describe(
            [(name, size, 1) for name, size in _OBSERVED], 289, None, anchor=BODIES[1], motion_file=file
        )
        self._clip = _Pose(*map(self.constant, clip))
        self._last_frame = len(clip.joint_pos) - 1
        self._bodies = self.body_ids(BODIES)
        self._root_com = self.constant(model.body(BODIES[0]).ipos)
        low, high = self.constant(model.jnt_range[1:].T)
        self._joint_middle, self._joint_reach = (low + high) / 2, 0.9 * (high - low) / 2
        seconds = -(-self._last_frame // robot.CONTROL_HZ)
        self.state |= {"frame": self.zeros().long(), "failures": self.constant([0] * seconds)}

    def reset(self, mask: Tensor) -> Observation:
        frame = self._start_frames()
        start = self._reference(frame)
        quat, spin = start.quat[:, 0], start.spin[:, 0]
        velocity = start.velocity[:, 0] - rotations.cross(spin, rotations.rotate(quat, self._root_com))
        qpos = torch.cat((start.position[:, 0], quat, start.joint_pos), dim=1)
        qvel = torch.cat((velocity, rotations.rotate(rotations.inverse(quat), spin), start.joint_vel), dim=1)
        physics = self.place(mask, qpos, qvel, frame=frame)
        return self._observe(physics, self._pose(physics), self._reference(self.state["frame"]))

    def step(self, action: Tensor) -> Step:
        physics, action_change = self.actuate(action)
        frame = self.state["frame"].add_(1).clamp_(max=self._last_frame)
        pose, wanted = self._pose(physics), self._reference(frame)
        anchor, wanted_anchor = pose.position[:, _ANCHOR], wanted.position[:, _ANCHOR]
        facing, wanted_facing = pose.quat[:, _ANCHOR], wanted.quat[:, _ANCHOR]

        # The limbs are judged against the clip moved to where the robot stands and faces.
        turn = rotations.heading(rotations.multiply(facing, rotations.inverse(wanted_facing)))
        origin = torch.cat((anchor[..., :2], wanted_anchor[..., 2:]), dim=-1)
        offset = origin + rotations.rotate(turn, wanted.position - wanted_anchor) - pose.position
        twist = rotations.angle_between(rotations.multiply(turn, wanted.quat), pose.quat)
        overreach = (pose.joint_pos - self._joint_middle).abs() - self._joint_reach
        terms = {
            "anchor_position": _closeness(wanted_anchor - anchor, 0.3),
            "anchor_rotation": _closeness(rotations.angle_between(wanted_facing, facing)[..., None], 0.4),
            "body_position": _closeness(offset, 0.3),
            "body_rotation": _closeness(twist[..., None], 0.4),
            "body_velocity": _closeness(wanted.velocity - pose.velocity, 1.0),
            "body_spin": _closeness(wanted.spin - pose.spin, 3.14),
            "action_rate": action_change,
            "joint_limits": overreach.clamp(min=0).sum(dim=1),
            "contacts": physics.sensordata[:, 0] - physics.sensordata[:, 1:].sum(dim=1),
        }
        reward, metrics = self.reward(terms, self.weights)

        height_error = torch.cat((offset[:, _ANCHOR, 2], offset[:, _ENDS, 2]), dim=1).abs().amax(dim=1)
        tilt_error = (rotations.gravity(wanted_facing) - rotations.gravity(facing))[:, 0, 2].abs()
        lost = (height_error > _MAX_HEIGHT_ERROR) | (tilt_error > _MAX_TILT_ERROR)
        self.state["failures"].mul_(0.999).index_add_(0, (frame - 1) // robot.CONTROL_HZ, lost.float())
        return Step(
            observation=self._observe(physics, pose, wanted),
            reward=reward,
            terminated=lost,
            truncated=(self.state["age"] >= _EPISODE_STEPS) | (frame == self._last_frame),
            metrics=metrics,
        )

    def _start_frames(self) -> Tensor:
        """Draws start frames. Half are spread evenly, and the others lead into the seconds where episodes fail."""
        failures = self.state["failures"] + 1e-6
        odds = (failures / failures.sum() + 1 / len(failures)).cumsum(dim=0)
        second = torch.bucketize(self.uniform() + 1, odds[:-1])
        # An episode starts up to half a second early, or it would start after the moment that goes wrong.
        frame = (second + self.uniform() * 0.75 + 0.25) * robot.CONTROL_HZ
        return frame.abs().long() % self._last_frame

    def _reference(self, frame: Tensor) -> _Pose:
        return _Pose(*(array.index_select(0, frame) for array in self._clip))

    def _pose(self, physics: State) -> _Pose:
        position, quat, center, twist = (
            field.index_select(1, self._bodies) for field in (physics.xpos, physics.xquat, physics.xipos, physics.cvel)
        )
        # MuJoCo gives each velocity at the whole robot's centre of mass.
        velocity = twist[..., 3:] + rotations.cross(twist[..., :3], center - physics.subtree_com[:, 1:2])
        return _Pose(physics.qpos[:, 7:], physics.qvel[:, 6:], position, quat, velocity, twist[..., :3])

    def _observe(self, physics: State, pose: _Pose, wanted: _Pose) -> Observation:
        # These are the clip's anchor and then the robot's own bodies, all in the frame of the robot's anchor.
        back = rotations.inverse(pose.quat[:, _ANCHOR])
        positions = torch.cat((wanted.position[:, _ANCHOR], pose.position), dim=1) - pose.position[:, _ANCHOR]
        positions = rotations.rotate(back, positions)
        axes = rotations.two_axes(rotations.multiply(back, torch.cat((wanted.quat[:, _ANCHOR], pose.quat), 1)))
        velocity = rotations.rotate(rotations.inverse(physics.qpos[:, 3:7]), physics.qvel[:, :3])
        goal = wanted.joint_pos, wanted.joint_vel, positions[:, 0], axes[:, 0]
        own = velocity, physics.qvel[:, 3:6], pose.joint_pos - self.standing, pose.joint_vel
        actor = torch.cat((*goal, *own, self.state["actions"][:, 0]), dim=1)
        privileged = positions[:, 1:].flatten(1), axes[:, 1:].flatten(1), velocity
        return Observation(actor, torch.cat((actor, *privileged), dim=1))


def _closeness(error: Tensor, width: float) -> Tensor:
    """Turns errors of shape [worlds, bodies, components] into a score for each world, which is 1 for no error."""
    return (error.square().sum(dim=2).mean(dim=1) / -(width**2)).exp()
