"""Steps a robot's task: it drives the motors, runs the simulator, and has the terms judge and observe the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from mpstrain.contract.config.task_options import RobotOptions
from mpstrain.contract.report.records import CONTACT_OVERFLOWS, MEASURE_PREFIX
from mpstrain.env import Context, EnvSpec, Observation, Step
from mpstrain.execution.episodes import Episodic
from mpstrain.robots import common_terms, deployment
from mpstrain.robots.camera import Camera
from mpstrain.robots.goal import GoalKind
from mpstrain.robots.observer import Observer
from mpstrain.robots.payer import Payer
from mpstrain.robots.rig import Rig
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS, Robot, refusal
from mpstrain.robots.survey import survey
from mpstrain.robots.terms import Measure, Observed, Reward, Term, Termination, Variable
from mpstrain.robots.variations import draw_variations
from mpstrain.robots.world import Constants, World
from mpstrain.simulators.base import Scene, State
from mpstrain.simulators.choice import open_simulator

_PUSH_CHANCE = 1 / (5 * CONTROL_HZ)
_RESERVED = ("history", "penalty_scale", "mean_length", "simulator", "overflows")

Kind = TypeVar("Kind", bound=Term)


class RobotEnvironment(Episodic):
    def __init__(
        self, context: Context, robot: Robot, goal: GoalKind, terms: Sequence[Term], options: RobotOptions
    ) -> None:
        super().__init__(context)
        self._options, self._episode_steps = options, round(options.episode_seconds * CONTROL_HZ)
        self.rig = Rig(robot, options.model_file, options.rough_height())
        self._randomize = options.randomize.in_effect()
        self._constants = Constants(self.rig, self.device)
        # The recent actions are kept with the newest first.
        self.state["actions"] = self.zeros(self._randomize.action_delay + 1, len(self.rig.joints))
        self.state["delay"] = self.zeros().long()
        self._goal = goal.build(self, self._constants, options)

        terms = _as_configured(terms, options)
        self._variables, self._terminations, self._measures = (_of(k, terms) for k in (Variable, Termination, Measure))
        for term in _of(Variable, terms):
            if term.name in (*self.state, *_RESERVED):
                raise refusal(f"the task keeps its own state under the name {term.name}. Rename that Variable.")
            self.state[term.name] = self.zeros(term.size)
        if not _of(Reward, terms) or all(term.critic_only for term in _of(Observed, terms)):
            raise refusal("the task needs a Reward, and an Observed term that the actor sees. Add what it lacks.")
        self._nowhere = self.zeros().bool()
        found = survey(terms, self.rig, self._nowhere, self._look)
        self._observer = Observer(self, _of(Observed, terms), found.sizes, options.history)
        self._payer = Payer(self, _of(Reward, terms), options.penalty_scale, self._episode_steps)

        if found.needs_contacts:
            self.rig.add_contact_sensors()
        variations = draw_variations(self.rig, self._randomize, context)
        limits = options.max_contacts, options.max_constraints
        scene = Scene(self.rig.model, SUBSTEPS, variations, found.needs_current_poses, *limits)
        self.simulator = open_simulator(scene, context)
        self.capturable = self.simulator.capturable
        self.spec = self._describe()
        self._camera: Camera | None = None

    def reset(self, mask: Tensor) -> Observation:
        start, choices = self._goal.start(), self._randomize.action_delay + 1
        delay = ((self.uniform() + 1) / 2 * choices).long() % choices
        self.restart(mask, actions=0.0, delay=delay, **start.state, **{term.name: 0.0 for term in self._variables})
        qpos = start.qpos
        if self._randomize.start_pose:
            qpos = qpos + F.pad(self._randomize.start_pose * self.uniform(len(self.rig.joints)), (7, 0))
        return self._observer.observe(self._look(self.simulator.place(mask, qpos, start.qvel)), mask)

    def step(self, action: Tensor) -> Step:
        self.tick()
        previous_action = self.state["actions"][:, 0].clone()
        world = self._look(self._actuate(action), previous_action)
        self._goal.advance()
        for term in self._variables:
            self.state[term.name].copy_(term.function(world, **term.parameters))
        terminated = self._nowhere
        for term in self._terminations:
            terminated = terminated | term.function(world, **term.parameters)
        truncated = self._goal.is_over(world, self.state["age"] >= self._episode_steps)
        reward, metrics = self._payer.pay(world, terminated | truncated)
        world.terminated, world.truncated = terminated, truncated
        for term in self._measures:
            metrics[MEASURE_PREFIX + term.name] = term.function(world, **term.parameters).to(reward, copy=True)
        if self.simulator.overflows is not None:
            metrics[CONTACT_OVERFLOWS] = self.simulator.overflows
        self._goal.conclude(world)
        observation = self._observer.observe(world)
        return Step(observation=observation, reward=reward, terminated=terminated, truncated=truncated, metrics=metrics)

    def begin_evaluation(self) -> int:
        return self._goal.begin_evaluation() or self._episode_steps

    def state_dict(self) -> dict[str, Tensor]:
        counted = {} if self.simulator.overflows is None else {"overflows": self.simulator.overflows}
        return super().state_dict() | {"simulator": self.simulator.save()} | counted

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        # A checkpoint of format 1 lacks the variables and the count. They then start from 0.
        super().load_state_dict(self.state | dict(state))
        self.simulator.restore(state["simulator"])
        if self.simulator.overflows is not None and "overflows" in state:
            self.simulator.overflows.copy_(state["overflows"])

    def render(self) -> Tensor:
        self._camera = self._camera or Camera(self.rig)
        return torch.from_numpy(self._camera.draw(self.simulator.state().qpos[0].numpy(force=True)))

    def close(self) -> None:
        if self._camera:
            self._camera.close()

    def _look(self, physics: State, previous_action: Tensor | None = None) -> World:
        previous_action = self.state["actions"][:, 0] if previous_action is None else previous_action
        return World(self._constants, self._goal, self.state, physics, previous_action)

    def _actuate(self, action: Tensor) -> State:
        randomize = self._randomize
        actions = torch.cat((action[:, None], self.state["actions"][:, :-1]), dim=1)
        self.set_state(actions=actions)
        if randomize.action_delay:
            action = actions.take_along_dim(self.state["delay"][:, None, None], dim=1)[:, 0]
        kick = None
        if randomize.push_speed:
            kick = self.uniform(2) * randomize.push_speed * (self.uniform(1).abs() < _PUSH_CHANCE)
        return self.simulator.step(self._goal.pose_at_no_action() + self._options.action_scale * action, kick)

    def _describe(self) -> EnvSpec:
        rig, options, observer = self.rig, self._options, self._observer
        limits = [options.action_limit or motor.action_limit for motor in rig.motors]
        for joint in rig.joints_matching(options.held_joints) if options.held_joints else ():
            limits[joint] = 0
        return EnvSpec(
            obs_dim=observer.actor_size,
            critic_obs_dim=observer.critic_size,
            action_low=[-limit for limit in limits],
            action_high=limits,
            symmetry=observer.symmetry(rig, self._goal.clock_mirror()),
            last_action=observer.place_of(common_terms.last_action),
            deployment=observer.describe() | deployment.describe(rig, options.action_scale) | self._goal.describe(),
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
        if not isinstance(term, Observed) or term.scale:
            configured.append(term)
    return configured


def _of(kind: type[Kind], terms: Sequence[Term]) -> list[Kind]:
    return [term for term in terms if isinstance(term, kind)]
