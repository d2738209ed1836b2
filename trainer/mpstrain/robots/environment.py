"""Steps a robot's task: it drives the motors, runs the simulator, and has the terms judge and observe the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from mpstrain.api.errors import check_contacts
from mpstrain.api.report import CONTACT_OVERFLOWS, MEASURE_PREFIX
from mpstrain.config.config import derive_seed
from mpstrain.config.task_options import Randomize, RobotOptions
from mpstrain.env import Context, EnvSpec, Observation, Step
from mpstrain.episodic import Episodic
from mpstrain.robots import common_terms, ground
from mpstrain.robots.commands import CommandKind
from mpstrain.robots.managers import ObservationManager, RewardManager, inspect_terms
from mpstrain.robots.model import Camera, RobotModel
from mpstrain.robots.model_files import describe_model
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS, Robot, refusal
from mpstrain.robots.simulator import Scene, State, Variations, open_simulator
from mpstrain.robots.terms import Measure, Observed, Reward, Term, Termination, Variable
from mpstrain.robots.world import Constants, World

_PUSH_CHANCE = 1 / (5 * CONTROL_HZ)
_RESERVED = ("history", "penalty_scale", "mean_length", "simulator")

Kind = TypeVar("Kind", bound=Term)


class RobotEnvironment(Episodic):
    def __init__(
        self, context: Context, robot: Robot, command: CommandKind, terms: Sequence[Term], options: RobotOptions
    ) -> None:
        super().__init__(context)
        self._options, self._episode_steps = options, round(options.episode_seconds * CONTROL_HZ)
        self.robot_model = RobotModel(robot, options.model_file, options.rough_height(), self.keep)
        self._randomize = options.randomize.in_effect()
        self._constants = Constants(self.robot_model, self.device)
        # The recent actions are kept with the newest first.
        self.state["actions"] = self.zeros(self._randomize.action_delay + 1, len(self.robot_model.joints))
        self.state["delay"] = self.zeros().long()
        self._command = command.build(self, self._constants, options)

        terms = _as_configured(terms, options)
        self._variables, self._terminations, self._measures = (_of(k, terms) for k in (Variable, Termination, Measure))
        for term in _of(Variable, terms):
            if term.name in (*self.state, *_RESERVED):
                raise refusal(f"the task keeps its own state under the name {term.name}. Rename that Variable.")
            self.state[term.name] = self.zeros(term.size)
        if not _of(Reward, terms) or all(term.critic_only for term in _of(Observed, terms)):
            raise refusal("the task needs a Reward, and an Observed term that the actor sees. Add what it lacks.")
        self._nowhere = self.zeros().bool()
        found = inspect_terms(terms, self.robot_model, self._nowhere, self._look)
        self._observations = ObservationManager(self, _of(Observed, terms), found.sizes, options.history)
        self._rewards = RewardManager(self, _of(Reward, terms), options.penalty_scale, self._episode_steps)

        if found.needs_contacts:
            self.robot_model.add_contact_sensors()
        variations = draw_variations(self.robot_model, self._randomize, context)
        # A foot touches several cells of a height field at once.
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
        self.restart(mask, actions=0.0, delay=delay, **start.state, **{term.name: 0.0 for term in self._variables})
        qpos = start.qpos
        if self._randomize.start_pose:
            qpos = qpos + F.pad(self._randomize.start_pose * self.uniform(len(self.robot_model.joints)), (7, 0))
        return self._observations.observe(self._look(self.simulator.place(mask, qpos, start.qvel)), mask)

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
        reward, metrics = self._rewards.compute(world, terminated | truncated)
        world.terminated, world.truncated = terminated, truncated
        for term in self._measures:
            metrics[MEASURE_PREFIX + term.name] = term.function(world, **term.parameters).to(reward, copy=True)
        if self.simulator.overflows is not None:
            metrics[CONTACT_OVERFLOWS] = self.simulator.overflows
        self._command.conclude(world)
        observation = self._observations.observe(world)
        return Step(observation=observation, reward=reward, terminated=terminated, truncated=truncated, metrics=metrics)

    def begin_evaluation(self) -> int:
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
        if randomize.push_speed:
            kick = self.uniform(2) * randomize.push_speed * (self.uniform(1).abs() < _PUSH_CHANCE)
        return self.simulator.step(self._command.pose_at_no_action() + self._options.action_scale * action, kick)

    def _describe(self, score: Mapping[str, float]) -> EnvSpec:
        robot_model, options, observations = self.robot_model, self._options, self._observations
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
        elif isinstance(term, Termination) and not values["terminations"][term.name]:
            continue
        if not isinstance(term, Observed) or term.scale:
            configured.append(term)
    return configured


def _of(kind: type[Kind], terms: Sequence[Term]) -> list[Kind]:
    return [term for term in terms if isinstance(term, kind)]


def draw_variations(robot_model: RobotModel, options: Randomize, context: Context) -> Variations:
    """Draws the variations once from the seed, so that a resumed run meets the same worlds."""
    model, torso = (
        robot_model.model,
        robot_model.body(robot_model.robot.torso) if robot_model.robot.torso else robot_model.base,
    )
    random, worlds = np.random.default_rng(derive_seed(context.seed, "variations")), context.num_envs
    fields: dict[str, NDArray[np.float64]] = {}

    def field(name: str) -> NDArray[np.float64]:
        return fields.setdefault(name, np.repeat(getattr(model, name)[None], worlds, axis=0))

    if options.friction:
        # A contact takes its friction from either geom, from the larger of the two, or from a listed pair.
        drawn = random.uniform(*options.friction, (worlds, 1))
        field("geom_friction")[..., 0] = drawn
        if model.npair:
            field("pair_friction")[..., :2] = drawn[..., None]
    if options.mass or options.center_of_mass:
        low, high = options.mass or (1, 1)
        factor = random.uniform(low, high, (worlds, model.nbody))
        field("body_mass")[:] *= factor
        field("body_inertia")[:] *= factor[..., None]
        shift = random.uniform(-options.center_of_mass, options.center_of_mass, (worlds, 3))
        field("body_ipos")[:, torso] += shift
    if options.gains:
        kp, kv = random.uniform(*options.gains, (2, worlds, model.nu))
        field("actuator_gainprm")[..., 0] *= kp
        field("actuator_biasprm")[..., 1] *= kp
        field("actuator_biasprm")[..., 2] *= kv
    return fields


def _controller_facts(robot_model: RobotModel, action_scale: float) -> dict[str, object]:
    model = robot_model.model
    return {
        "robot": robot_model.robot.name,
        "model": describe_model(robot_model.model_file or robot_model.robot.model_file),
        "model_sha256": robot_model.sha256,
        "base_body": model.body(robot_model.base).name,
        "frame": "velocities, gravity and commands are in base_body's frame: x forward, y left, z up",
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
        "armature": model.dof_armature[6:],
    }
