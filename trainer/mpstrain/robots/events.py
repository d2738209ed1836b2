"""Runs a task's events and its user's commands. The keys under `env.randomize` are events too."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from mpstrain.config.config import derive_seed
from mpstrain.config.task_options import Randomize
from mpstrain.env import Context
from mpstrain.episodic import Episodic
from mpstrain.robots import rotations
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, refusal
from mpstrain.robots.terms import Change, Command, Event
from mpstrain.robots.world import Constants, World

FORCE = "base_force"
# Both simulators can give each world its own values of these.
_VARIABLE_FIELDS = (
    *("body_mass", "body_inertia", "body_ipos", "geom_friction", "pair_friction"),
    *("dof_armature", "dof_damping", "dof_frictionloss", "actuator_gainprm", "actuator_biasprm", "actuator_forcerange"),
)


class Models:
    """Holds every environment's model, for an event at the start to edit. A resumed run meets the same ones again."""

    def __init__(self, robot_model: RobotModel, context: Context) -> None:
        self._robot_model, self.count = robot_model, context.num_envs
        # This is the MjModel that they all start from, in which to look up names.
        self.nominal = robot_model.model
        self.random = np.random.default_rng(derive_seed(context.seed, "variations"))
        self._fields: dict[str, NDArray[np.float64]] = {}

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        """Returns this field of MjModel, with the environments along a new first axis. Change it in place."""
        if name not in _VARIABLE_FIELDS:
            raise refusal(f"{name!r:.80} cannot differ between environments. Use {', '.join(_VARIABLE_FIELDS)}.")
        if name not in self._fields:
            self._fields[name] = np.repeat(getattr(self.nominal, name)[None], self.count, axis=0)
        return self._fields[name]

    def __setitem__(self, name: str, values: NDArray[np.float64]) -> None:
        self[name][:] = values


def randomization(options: Randomize) -> list[Event]:
    push = partial(_push, speed=options.push_speed)
    events = [
        (options.friction, Event("friction", partial(_vary_friction, options=options), "start")),
        (options.mass or options.center_of_mass, Event("mass", partial(_vary_mass, options=options), "start")),
        (options.gains, Event("gains", partial(_vary_gains, options=options), "start")),
        (options.strength, Event("strength", partial(_vary_strength, options=options), "start")),
        (options.twist_friction, Event("twist", partial(_resist_twisting, most=options.twist_friction), "start")),
        (options.start_pose, Event("start_pose", partial(_move_joints, by=options.start_pose), "reset")),
        (options.push_speed, Event("push", push, "interval", seconds=options.push_seconds)),
    ]
    return [event for is_on, event in events if is_on]


def _vary_friction(models: Models, options: Randomize) -> None:
    assert options.friction
    drawn = models.random.uniform(*options.friction, (models.count, 1))
    # A contact takes its friction from either geom, from the larger of the two, or from a listed pair.
    fields = [models["geom_friction"][..., :1], *([models["pair_friction"][..., :2]] if models.nominal.npair else [])]
    for sliding in fields:
        sliding[:] = drawn[..., None] * (sliding if models._robot_model.is_checked else 1)


def _vary_mass(models: Models, options: Randomize) -> None:
    robot_model = models._robot_model
    low, high = options.mass or (1, 1)
    factor = models.random.uniform(low, high, (models.count, models.nominal.nbody))
    models["body_mass"] *= factor
    models["body_inertia"] *= factor[..., None]
    # URDF often has a base with no mass, and the trunk fixed to it.
    rigid = models.nominal.body_mass * (models.nominal.body_weldid == robot_model.base)
    base = int(rigid.argmax()) if robot_model.is_checked else robot_model.base
    torso = robot_model.body(robot_model.robot.torso) if robot_model.robot.torso else base
    most = options.center_of_mass
    models["body_ipos"][:, torso] += models.random.uniform(-most, most, (models.count, 3))


def _vary_gains(models: Models, options: Randomize) -> None:
    assert options.gains
    kp, kv = models.random.uniform(*options.gains, (2, models.count, models.nominal.nu))
    models["actuator_gainprm"][..., 0] *= kp
    models["actuator_biasprm"][..., 1] *= kp
    models["actuator_biasprm"][..., 2] *= kv


def _vary_strength(models: Models, options: Randomize) -> None:
    """A low battery weakens all the motors together, which gains that are drawn for each joint all but never do."""
    assert options.strength
    factor = models.random.uniform(*options.strength, (models.count, 1, 1))
    for name in ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange"):
        models[name] *= factor


def _resist_twisting(models: Models, most: float) -> None:
    """Soft feet resist twisting, and simulated ones that touch the ground at a point do not."""
    models["dof_frictionloss"][:, 5] = models.random.uniform(0, most, models.count)


def _move_joints(world: World, by: float) -> Change:
    return Change(joint_position=by * world.uniform(len(world.standing_pose)))


def _push(world: World, speed: float) -> Change:
    return Change(base_velocity=F.pad(world.uniform(2) * speed, (0, 1)))


class EventManager:
    def __init__(
        self, episodes: Episodic, constants: Constants, events: Sequence[Event], commands: Sequence[Command]
    ) -> None:
        self._episodes, self._constants, self._commands = episodes, constants, commands
        self._at_reset = [event for event in events if event.when == "reset"]
        self._at_intervals = [(event, 1 / (event.seconds * CONTROL_HZ)) for event in events if event.seconds]
        self.has_intervals = bool(self._at_intervals)
        episodes.state |= {_ends(command): episodes.zeros() for command in commands if command.seconds}

    def reset(self, world: World, mask: Tensor, qpos: Tensor, qvel: Tensor) -> tuple[Tensor, Tensor]:
        """`world` shows the start that `qpos` and `qvel` hold. Returns that start as the events have changed it."""
        for event in self._at_reset:
            change: Change = event.function(world, **event.parameters)
            if change.joint_position is not None:
                qpos = qpos + self._constants.as_qpos(change.joint_position)
            if change.base_position is not None:
                qpos = qpos + F.pad(self._over_the_ground(world, change.base_position), (0, self._constants.nq - 3))
            if change.base_turn is not None:
                qpos = self._turned(qpos, change.base_turn)
            for kick in self._kicks(change, qpos[:, 3:7]):
                qvel = qvel + kick
            self._set_state(mask, change)
        for command in self._commands:
            self._draw(command, world, mask)
        return qpos, qvel

    def before_physics(self, world: World) -> Tensor | None:
        """Returns what to add to each world's velocities."""
        total = None
        for event, chance in self._at_intervals:
            change: Change = event.function(world, **event.parameters)
            is_due = self._episodes.uniform(1).abs() < chance
            for kick in self._kicks(change, world._physics.qpos[:, 3:7]):
                total = kick * is_due if total is None else total + kick * is_due
            self._set_state(is_due[:, 0], change)
        return total

    def renew_commands(self, world: World) -> None:
        for command in self._commands:
            if command.seconds:
                self._draw(command, world, world.state["age"] >= world.state[_ends(command)])

    def _draw(self, command: Command, world: World, mask: Tensor) -> None:
        fresh = {command.name: command.function(world, **command.parameters)}
        if command.seconds:
            least, most = command.seconds
            seconds = least + (most - least) * self._episodes.uniform().abs()
            fresh[_ends(command)] = world.state["age"] + (seconds * CONTROL_HZ).round()
        self._episodes.set_state_where(mask, **fresh)

    def _over_the_ground(self, world: World, shift: Tensor) -> Tensor:
        """Adds the ground's rise along a shift, so that the robot does not start inside a step."""
        constants = self._constants
        if constants.robot_model.height_map is None:
            return shift
        feet = world.base_position[:, None] + rotations.rotate(world.base_quat[:, None], constants.stances)
        before, after = (
            torch.as_tensor(constants.ground_height(at)).amax(dim=1) for at in (feet, feet + shift[:, None])
        )
        return shift + F.pad((after - before)[:, None], (2, 0))

    def _turned(self, qpos: Tensor, turn: Tensor) -> Tensor:
        """Turns the robot about its middle."""
        position, quat, center = qpos[:, :3], rotations.multiply(turn, qpos[:, 3:7]), self._constants.center
        if center is not None:
            position = position + rotations.rotate(qpos[:, 3:7], center) - rotations.rotate(quat, center)
        return torch.cat((position, quat, qpos[:, 7:]), dim=1)

    def _kicks(self, change: Change, quat: Tensor) -> list[Tensor]:
        constants, kicks = self._constants, []
        if change.base_velocity is not None:
            kicks.append(F.pad(change.base_velocity, (0, constants.nv - 3)))
        if (spin := change.base_angular_velocity) is not None:
            if constants.upright is not None:
                spin = rotations.rotate(rotations.inverse(constants.upright), spin)
            kicks.append(F.pad(spin, (3, constants.nv - 6)))
            if constants.center is not None:
                kicks.append(
                    F.pad(rotations.rotate(quat, rotations.cross(constants.center, spin)), (0, constants.nv - 3))
                )
        if change.joint_velocity is not None:
            kicks.append(constants.as_qvel(change.joint_velocity))
        return kicks

    def _set_state(self, mask: Tensor, change: Change) -> None:
        force: Mapping[str, Tensor] = {} if change.base_force is None else {FORCE: change.base_force}
        self._episodes.set_state_where(mask, **force, **(change.variables or {}))


def _ends(command: Command) -> str:
    # No term's name can have a space.
    return f"{command.name} ends"
