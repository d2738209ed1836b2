"""Steps a robot's task: it drives the motors, runs the simulator, and has the terms judge and observe the result."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from mpstrain.api.errors import check_contacts
from mpstrain.api.report import CONTACT_OVERFLOWS, MEASURE_PREFIX
from mpstrain.config.task_options import RobotOptions
from mpstrain.env import Context, EnvSpec, Observation, Step
from mpstrain.episodic import Episodic
from mpstrain.robots import common_terms, ground
from mpstrain.robots.camera import Camera
from mpstrain.robots.checks import check_robot
from mpstrain.robots.commands import CommandKind
from mpstrain.robots.events import FORCE, EventManager, Models, randomization
from mpstrain.robots.inspection import check_timing, inspect_terms, run_start_events
from mpstrain.robots.managers import ObservationManager, RewardManager
from mpstrain.robots.model import RobotModel
from mpstrain.robots.model_files import describe_model
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS, Robot, refusal
from mpstrain.robots.simulator import Scene, State, open_simulator
from mpstrain.robots.terms import Command, Event, Measure, Observed, Reward, Term, Termination, Variable
from mpstrain.robots.world import Constants, World

log = logging.getLogger(__name__)

_RESERVED = ("history", "penalty_scale", "mean_length", "simulator", FORCE)

Kind = TypeVar("Kind", bound=Term)


class RobotEnvironment(Episodic):
    def __init__(
        self, context: Context, robot: Robot, command: CommandKind, terms: Sequence[Term], options: RobotOptions
    ) -> None:
        super().__init__(context)
        self.options, self._episode_steps = options, round(options.episode_seconds * CONTROL_HZ)
        self.robot_model = RobotModel(robot, options, self.keep)
        self.rest = check_robot(self.robot_model) if options.check_robot else None
        _warn_of_strangers(self.robot_model)
        self._randomize = options.randomize.in_effect()
        self._constants = Constants(self.robot_model, self)
        # The recent actions are kept with the newest first.
        self.state["actions"] = self.zeros(self._randomize.action_delay + 1, len(self.robot_model.joints))
        self.state["delay"] = self.zeros().long()
        self._command = command.build(self, self._constants, options)

        check_timing(terms)
        self._starting_at_0 = self._make_room(terms)
        terms = [*randomization(self._randomize), *_as_configured(terms, options)]
        self._variables, self._terminations, self._measures = (_of(k, terms) for k in (Variable, Termination, Measure))
        if not _of(Reward, terms) or all(term.critic_only for term in _of(Observed, terms)):
            raise refusal("the task needs a Reward, and an Observed term that the actor sees. Add what it lacks.")
        self._command.give_way_to(_of(Command, terms))
        at_start = [event for event in _of(Event, terms) if event.when == "start"]
        terms = [term for term in terms if term not in at_start]
        self._nowhere = self.zeros().bool()
        found = inspect_terms(terms, self.robot_model, self._nowhere, self._look)
        self.rewind()
        if found.has_forces:
            self.state[FORCE], self._starting_at_0[FORCE] = self.zeros(3), 0.0
        self._events = EventManager(self, self._constants, _of(Event, terms), _of(Command, terms))
        self._observations = ObservationManager(self, _of(Observed, terms), found.sizes, options.history)
        self._rewards = RewardManager(self, _of(Reward, terms), options.penalty_scale, self._episode_steps)

        if found.needs_sensors:
            self._constants.sensors.install()
        variations = run_start_events(at_start, Models(self.robot_model, context))
        for column, name in enumerate(("geom_friction", "actuator_gainprm")):
            if name in variations:
                factors = variations[name][..., 0].sum(axis=1) / getattr(self.robot_model.model, name)[:, 0].sum()
                self._constants.model_factors[:, column] = self._constants.tensor(factors)
        # On uneven ground, a foot touches several cells or steps at once.
        room = 1 if self.robot_model.height_map is None else 2
        limits = room * options.max_contacts, room * options.max_constraints
        scene = Scene(self.robot_model.model, SUBSTEPS, variations, found.needs_current_poses, *limits)
        self.simulator = open_simulator(scene, context)
        self.capturable = self.simulator.capturable
        self.spec = self._describe(command.score)
        self._camera: Camera | None = None

    def reset(self, mask: Tensor) -> Observation:
        start, choices = self._command.start(), self._randomize.action_delay + 1
        delay = ((self.uniform() + 1) / 2 * choices).long() % choices
        self.restart(mask, actions=0.0, delay=delay, **start.state, **self._starting_at_0)
        qpos, qvel = self._events.reset(self._look(State.of(start.qpos, start.qvel)), mask, start.qpos, start.qvel)
        return self._observations.observe(self._look(self.simulator.place(mask, qpos, qvel)), mask)

    def step(self, action: Tensor) -> Step:
        self.tick()
        previous_action = self.state["actions"][:, 0].clone()
        world = self._look(self._actuate(action), previous_action)
        self._command.advance()
        for term in self._variables:
            self.state[term.name].copy_(term.function(world, **term.parameters))
        terminated = self._nowhere
        for term in self._terminations:
            terminated = terminated | term.function(world, **term.parameters)
        truncated = self._command.is_over(world, self.state["age"] >= self._episode_steps)
        world.terminated, world.truncated = terminated, truncated
        reward, metrics = self._rewards.compute(world)
        for term in self._measures:
            metrics[MEASURE_PREFIX + term.name] = term.function(world, **term.parameters).to(reward, copy=True)
        if self.simulator.overflows is not None:
            metrics[CONTACT_OVERFLOWS] = self.simulator.overflows
        metrics |= self._command.conclude(world)
        self._events.renew_commands(world)
        observation = self._observations.observe(world)
        return Step(observation=observation, reward=reward, terminated=terminated, truncated=truncated, metrics=metrics)

    def begin_evaluation(self) -> int:
        self._rewards.end_curriculum()
        return self._command.begin_evaluation() or self._episode_steps

    def state_dict(self) -> dict[str, Tensor]:
        # No checkpoint may hold what was learned from such steps.
        check_contacts(self.simulator.overflows)
        return super().state_dict() | {"simulator": self.simulator.save()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        # What is newer than the checkpoint, such as a variable, starts from 0.
        super().load_state_dict(self.state | dict(state))
        self.simulator.restore(state["simulator"])

    def render(self) -> Tensor:
        self._camera = self._camera or Camera(self.robot_model)
        return torch.from_numpy(self._camera.draw(self.simulator.state().qpos[0].numpy(force=True)))

    def close(self) -> None:
        if self._camera:
            self._camera.close()

    def _make_room(self, terms: Sequence[Term]) -> dict[str, float]:
        """Adds the rows of the variables and the commands to the state, and returns their values at a start."""
        added = {}
        for term in terms:
            if isinstance(term, Command) and term.name == "command" and "command" in self.state:
                if term.size != 3:
                    raise refusal("the term command stands for the velocity command, so its size must be 3. Rename it.")
            elif isinstance(term, Variable | Command):
                if term.name in (*self.state, *_RESERVED):
                    raise refusal(f"the task keeps its own state under the name {term.name}. Rename that term.")
                self.state[term.name], added[term.name] = self.zeros(term.size), 0.0
        return added

    def _look(self, physics: State, previous_action: Tensor | None = None) -> World:
        previous_action = self.state["actions"][:, 0] if previous_action is None else previous_action
        return World(self._constants, self._command, self.state, physics, previous_action)

    def _actuate(self, action: Tensor) -> State:
        randomize = self._randomize
        actions = torch.cat((action[:, None], self.state["actions"][:, :-1]), dim=1)
        self.set_state(actions=actions)
        if randomize.action_delay:
            action = actions.take_along_dim(self.state["delay"][:, None, None], dim=1)[:, 0]
        kick = None
        if self._events.has_intervals:
            kick = self._events.before_physics(self._look(self.simulator.coordinates()))
        targets = self._command.pose_at_no_action() + self.options.action_scale * action
        return self.simulator.step(targets, kick, self.state.get(FORCE))

    def _describe(self, score: Mapping[str, float]) -> EnvSpec:
        robot_model, options, observations = self.robot_model, self.options, self._observations
        limits = [options.action_limit or motor.action_limit for motor in robot_model.motors]
        for joint in robot_model.joints_matching(options.held_joints) if options.held_joints else ():
            limits[joint] = 0
        return EnvSpec(
            obs_dim=observations.actor_size,
            critic_obs_dim=observations.critic_size,
            action_low=[-limit for limit in limits],
            action_high=limits,
            symmetry=observations.symmetry(robot_model, self._command.clock_mirror()),
            last_action=observations.place_of(common_terms.last_action),
            deployment=observations.describe()
            | _controller_facts(robot_model, options.action_scale)
            | self._command.describe(),
            score={term.name: score[term.name] for term in self._measures if term.name in score},
        )


def _as_configured(terms: Sequence[Term], options: RobotOptions) -> list[Term]:
    """Returns the terms with the weights, scales and parameters that the keys give them."""
    values, configured = options.model_dump(), []
    for term in terms:
        term = replace(term, parameters={name: values["terms"][term.name][name] for name in term.parameters})
        if isinstance(term, Reward):
            term = replace(term, weight=values["rewards"][term.name])
        elif isinstance(term, Observed):
            term = replace(term, scale=values["observations"][term.name])
        elif (isinstance(term, Termination) and not values["terminations"][term.name]) or (
            isinstance(term, Event | Command) and not values["events"][term.name]
        ):
            continue
        if not isinstance(term, Observed) or term.scale:
            configured.append(term)
    return configured


def _of(kind: type[Kind], terms: Sequence[Term]) -> list[Kind]:
    return [term for term in terms if isinstance(term, kind)]


def _warn_of_strangers(robot_model: RobotModel) -> None:
    if welded := robot_model.sorted_joints.welded:
        log.warning("the model has joints that the task does not move, so they are welded: %s.", ", ".join(welded))
    if not robot_model.has_own_ground and len(obstacles := ground.fixtures(robot_model.flat)):
        log.warning(
            "the model holds fixed geoms that the robot can run into, %d in all, so its floor is not flat. "
            "If they are not meant, use the robot's own file and not a scene.",
            len(obstacles),
        )


def _controller_facts(robot_model: RobotModel, action_scale: float) -> dict[str, object]:
    model, (_, passive, welded) = robot_model.model, robot_model.sorted_joints
    dofs, standing = model.jnt_dofadr[robot_model.joint_ids], robot_model.standing()
    return {
        "robot": robot_model.robot.name,
        "model": describe_model(robot_model.source),
        "model_sha256": robot_model.sha256,
        "base_body": model.body(robot_model.base).name,
        "frame": "velocities, gravity and commands are along base_axes, which are forward, left and up in base_body",
        "base_axes": robot_model.axes,
        "base_center": robot_model.center,
        "control_hz": CONTROL_HZ,
        "physics_hz": CONTROL_HZ * SUBSTEPS,
        "floor_friction": model.geom(ground.FLOOR).friction[0],
        "start_height": robot_model.standing_height,
        "foot_bodies": [model.body(foot.body).name for foot in robot_model.feet],
        "foot_offsets": [foot.offset for foot in robot_model.feet],
        "joint_names": robot_model.joints,
        "standing_pose": robot_model.standing_pose,
        "action_scale": action_scale,
        "joint_target": "standing_pose + action_scale * action",
        "last_action": "the policy's latest output as it was sent, before any delay, and 0 at the start",
        "history_order": "the newest observation comes first, and the first one fills the history",
        "kp": [motor.kp for motor in robot_model.motors],
        "kv": [motor.kv for motor in robot_model.motors],
        "torque_limit": [motor.torque for motor in robot_model.motors],
        "armature": model.dof_armature[dofs],
        "joint_damping": model.dof_damping[dofs],
        "joint_friction": model.dof_frictionloss[dofs],
        "passive_joints": {name: standing.joint(name).qpos for name in passive},
        "welded_joints": welded,
        "excluded_pairs": robot_model.excluded_pairs,
    }
