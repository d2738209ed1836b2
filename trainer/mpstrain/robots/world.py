"""A `World` is what a term's function sees: every environment at one moment."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from mpstrain.episodic import Episodic
from mpstrain.robots import rotations
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, first_match
from mpstrain.robots.sensors import Sensors
from mpstrain.robots.simulator import State

Value = TypeVar("Value")

# A joint with no limits is said to have this one.
_NO_LIMIT = 1e4


class Constants:
    """Keeps the model's facts on the device. Each is made at its first use, because a CUDA graph can upload nothing."""

    def __init__(self, robot_model: RobotModel, episodes: Episodic) -> None:
        self.robot_model, self._device, self.uniform = robot_model, episodes.device, episodes.uniform
        self._made: dict[Hashable, Tensor] = {}
        self.sensors = Sensors(robot_model)
        self.standing_pose = self.tensor(robot_model.standing_pose)
        self.standing_qpos = self.tensor(robot_model.standing_qpos)
        self.foot_bodies = self.tensor([foot.body for foot in robot_model.feet], torch.long)
        self.foot_rest_heights = self.tensor([foot.rest_height for foot in robot_model.feet])
        # These are the base's middle and the feet, as the robot stands.
        self.stances = self.tensor([[0, 0, 0], *(foot.stance.tolist() for foot in robot_model.feet)])
        offsets = [foot.offset.tolist() for foot in robot_model.feet]
        self.foot_offsets = self.tensor(offsets) if any(map(any, offsets)) else None
        ranges = [robot_model.joint_ranges[joint] for joint in robot_model.joints]
        self.joint_limits = self.tensor(ranges).T.clamp(-_NO_LIMIT, _NO_LIMIT)
        self._map = (
            None if robot_model.height_map is None else [self.tensor(part.tolist()) for part in robot_model.height_map]
        )
        # Each of these is None for the usual robot, whose steps then spend nothing on it.
        model, ids = robot_model.model, robot_model.joint_ids
        self.upright = None if robot_model.axes.trace() == 3 else self.standing_qpos[3:7]
        self.center = self.tensor(robot_model.center) if robot_model.center.any() else None
        self._places = None
        if robot_model.sorted_joints.passive:
            self._places = [self.tensor(places[ids], torch.long) for places in (model.jnt_qposadr, model.jnt_dofadr)]
        self.nq, self.nv = model.nq, model.nv
        # The events at the start multiply each environment's friction and its motors' gains by these.
        self.model_factors = episodes.zeros(2) + 1

    def driven(self, qpos: Tensor, qvel: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the columns of the joints that have motors."""
        if self._places is None:
            return qpos[:, 7:], qvel[:, 6:]
        return qpos.index_select(1, self._places[0]), qvel.index_select(1, self._places[1])

    def as_qpos(self, angles: Tensor) -> Tensor:
        """Puts values for the joints that have motors into their columns, among zeros."""
        if self._places is None:
            return F.pad(angles, (7, 0))
        return angles.new_zeros(len(angles), self.nq).index_copy(1, self._places[0], angles)

    def as_qvel(self, speeds: Tensor) -> Tensor:
        if self._places is None:
            return F.pad(speeds, (6, 0))
        return speeds.new_zeros(len(speeds), self.nv).index_copy(1, self._places[1], speeds)

    def tensor(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)

    def once(self, key: Hashable, values: Callable[[], Any], dtype: torch.dtype = torch.float32) -> Tensor:
        if key not in self._made:
            self._made[key] = self.tensor(values(), dtype)
        return self._made[key]

    def ground_height(self, points: Tensor) -> Tensor | float:
        """Returns the ground's height under points of shape (environments, points, 2 or 3)."""
        if self._map is None:
            return 0.0
        heights, low, high = self._map
        grid = (points[None, ..., :2] - low) / (high - low) * 2 - 1
        return F.grid_sample(heights[None, None], grid.nan_to_num(), padding_mode="border", align_corners=True)[0, 0]


class World:
    """Each tensor has the environments along its first axis, and is in metres, seconds and radians. Change none.

    A quaternion is w, x, y, z. The base's frame has x forward, y to the left and z up, whatever the model's has.
    Joints are those with motors.
    """

    # A control step lasts this many seconds.
    dt = 1 / CONTROL_HZ
    # These two say where the step has ended an episode. Only a `Reward` or a `Measure` can read them.
    terminated: Tensor
    truncated: Tensor

    def __init__(
        self, constants: Constants, command: Any, state: Mapping[str, Tensor], physics: State, previous_action: Tensor
    ) -> None:
        self._constants, self._command, self._physics = constants, command, physics
        self._computed: dict[str, Any] = {}
        # This holds each `Variable` and `Command`, the episode's `age` in steps and, in a velocity task, the `command`.
        self.state = state
        # These are the action that the policy has just sent and the one before it, whatever delay they then meet.
        self.action, self.previous_action = state["actions"][:, 0], previous_action
        self.base_position, self.base_quat = physics.qpos[:, :3], physics.qpos[:, 3:7]
        # This is in the base's frame, as a gyroscope gives it.
        self.base_angular_velocity = physics.qvel[:, 3:6]
        self._base_velocity = physics.qvel[:, :3]
        if constants.center is not None:
            sweep = rotations.cross(self.base_angular_velocity, constants.center)
            self._base_velocity = self._base_velocity + rotations.rotate(self.base_quat, sweep)
            self.base_position = self.base_position + rotations.rotate(self.base_quat, constants.center)
        if constants.upright is not None:
            self.base_quat = rotations.multiply(self.base_quat, rotations.inverse(constants.upright))
            self.base_angular_velocity = rotations.rotate(constants.upright, self.base_angular_velocity)
        self.joint_position, self.joint_velocity = constants.driven(physics.qpos, physics.qvel)
        # These have no axis for the environments. The limits are two rows: the lowest and the highest angles.
        self.standing_pose, self.joint_limits = constants.standing_pose, constants.joint_limits

    @property
    def command(self) -> Tensor:
        """This is a velocity task's command: the speed forward, the speed to the left, and the rate of turn."""
        return self.state["command"]

    @property
    def gravity(self) -> Tensor:
        """This is the unit vector that points down, in the base's frame."""
        return self._once("gravity", lambda: rotations.gravity(self.base_quat))

    @property
    def base_linear_velocity(self) -> Tensor:
        """This is in the base's frame."""
        return self._once("velocity", lambda: rotations.rotate(rotations.inverse(self.base_quat), self._base_velocity))

    @property
    def base_height(self) -> Tensor:
        """This is above the ground."""
        position = self.base_position[:, None]
        return (position[..., 2] - self._constants.ground_height(position))[:, 0]

    @property
    def joint_offset(self) -> Tensor:
        """This is each joint's position minus its standing pose."""
        return self._once("joint offset", lambda: self.joint_position - self.standing_pose)

    @property
    def joint_torque(self) -> Tensor:
        """This is what each motor gave at the end of the last step."""
        return self._sensed(self._constants.sensors.torques())

    @property
    def foot_quat(self) -> Tensor:
        """This and `foot_position` are in the world's frame, with the feet along the second axis."""
        return self._physics.xquat.index_select(1, self._constants.foot_bodies)

    @property
    def foot_position(self) -> Tensor:
        constants = self._constants
        origins = self._physics.xpos.index_select(1, constants.foot_bodies)
        offsets = constants.foot_offsets
        return origins if offsets is None else origins + rotations.rotate(self.foot_quat, offsets)

    @property
    def foot_height(self) -> Tensor:
        """This is how far each foot is lifted off the ground."""
        position = self.foot_position
        return position[..., 2] - (self._constants.foot_rest_heights + self._constants.ground_height(position))

    @property
    def foot_contacts(self) -> Tensor:
        """This is each foot's number of contacts with the ground."""
        return self._contacts()[:, 1 : 1 + len(self._constants.foot_bodies)]

    @property
    def hand_contacts(self) -> Tensor:
        """This is each hand's number of contacts with the ground."""
        return self._contacts()[:, 1 + len(self._constants.foot_bodies) :]

    @property
    def other_contacts(self) -> Tensor:
        """This is the number of contacts with the ground that are no foot's and no hand's."""
        counts = self._contacts()
        return counts[:, 0] - counts[:, 1:].sum(dim=1)

    def contact_force(self, *names: str) -> Tensor:
        """Returns the ground's force on each of these feet or bodies, in the world's frame. No name means the feet."""
        names = names or tuple(self._constants.robot_model.robot.feet)
        return -self._sensed(self._constants.sensors.forces(names)).view(-1, len(names), 3)

    def height_scan(self, ahead: Sequence[float], left: Sequence[float]) -> Tensor:
        """Returns the ground's height on a level grid that turns with the base, with `left` counting fastest.

        The heights are counted from where the soles would be if the robot stood at its base's present height.
        """
        constants = self._constants
        grid = constants.once(("grid", len(ahead), *ahead, *left), lambda: [[x, y, 0] for x in ahead for y in left])
        points = self.base_position[:, None] + rotations.rotate(rotations.heading(self.base_quat)[:, None], grid)
        return constants.ground_height(points) - (points[..., 2] - constants.robot_model.height)

    def uniform(self, *shape: int) -> Tensor:
        """Draws numbers from -1 to 1, of this shape for each environment. A resumed run draws the same ones."""
        return self._constants.uniform(*shape)

    def body_position(self, *names: str) -> Tensor:
        """This and `body_quat` are in the world's frame, with these bodies along the second axis."""
        return self._physics.xpos.index_select(1, self._bodies(names))

    def body_quat(self, *names: str) -> Tensor:
        return self._physics.xquat.index_select(1, self._bodies(names))

    def body_velocities(self, *names: str) -> tuple[Tensor, Tensor]:
        """Returns the linear velocity of each body's centre of mass, and its angular velocity, in the world's frame."""
        physics, bodies, base = self._physics, self._bodies(names), self._constants.robot_model.base
        twist = physics.cvel.index_select(1, bodies)
        # MuJoCo gives each velocity at the whole robot's centre of mass.
        lever = physics.xipos.index_select(1, bodies) - physics.subtree_com[:, base : base + 1]
        return twist[..., 3:] + rotations.cross(twist[..., :3], lever), twist[..., :3]

    def joints(self, pattern: str) -> Tensor:
        """Returns the columns of the joints in whose names this regular expression is found."""
        return self._constants.once(
            ("joints", pattern), lambda: self._constants.robot_model.joints_matching(pattern), torch.long
        )

    def per_joint(self, values: Mapping[str, float], otherwise: float = 0.0) -> Tensor:
        """Returns a number for each joint: that of the first regular expression that is found in its name."""
        return self._constants.once(
            ("per joint", otherwise, *values.keys(), *values.values()),
            lambda: [first_match(values, name, otherwise) for name in self._constants.robot_model.joints],
        )

    def constant(self, values: Sequence[float]) -> Tensor:
        """Returns these numbers as a tensor on the device. `torch.tensor` would keep the task out of the CUDA graph."""
        return self._constants.once(("constant", *values), lambda: values)

    def _bodies(self, names: Sequence[str]) -> Tensor:
        return self._constants.once(
            ("bodies", *names), lambda: list(map(self._constants.robot_model.body, names)), torch.long
        )

    def _contacts(self) -> Tensor:
        return self._once("contacts", lambda: self._sensed(slice(self._constants.sensors.counts)))

    def _sensed(self, columns: slice) -> Tensor:
        # Before an episode's first step, the sensors still hold the last episode's values.
        return torch.where(self.state["age"][:, None] > 0, self._physics.sensordata[:, columns], 0)

    def _once(self, name: str, compute: Callable[[], Value]) -> Value:
        if name not in self._computed:
            self._computed[name] = compute()
        value: Value = self._computed[name]
        return value
