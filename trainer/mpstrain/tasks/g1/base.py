"""Both G1 tasks share this base: position control around the standing pose, rewards, and rendering."""

from collections.abc import Mapping, Sequence
from typing import Any

import mujoco
import torch
from torch import Tensor

from mpstrain.contract.config.task_options import G1Options
from mpstrain.contract.report.records import CONTACT_OVERFLOWS
from mpstrain.env import Context, EnvSpec, Symmetry
from mpstrain.simulators.base import Scene, State
from mpstrain.simulators.choice import open_simulator
from mpstrain.tasks.episodes import Episodic
from mpstrain.tasks.g1 import robot
from mpstrain.tasks.g1.randomize import draw_variations

JOINT_COUNT = len(robot.JOINTS)
_PUSH_CHANCE = 1 / (5 * robot.CONTROL_HZ)


class G1(Episodic):
    action_scale: float
    observes_bodies: bool

    def __init__(self, context: Context, options: G1Options, model: mujoco.MjModel) -> None:
        super().__init__(context)
        self.model, self._options = model, options
        variations = draw_variations(model, options.randomize, context)
        limits = options.max_contacts, options.max_constraints
        scene = Scene(model, robot.SUBSTEPS, variations, self.observes_bodies, *limits)
        self.simulator = open_simulator(scene, context)
        self.capturable = self.simulator.capturable
        self.standing = self.constant(robot.STANDING_POSE)
        weights = options.rewards.model_dump()
        self._terms, self.weights = list(weights), self.constant(list(weights.values()))
        # The recent actions are kept with the newest first.
        self.state["actions"] = self.zeros(options.randomize.action_delay + 1, JOINT_COUNT)
        self.state["delay"] = self.zeros().long()
        self._renderer: mujoco.Renderer | None = None

    def constant(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def body_ids(self, names: Sequence[str]) -> Tensor:
        return torch.tensor([self.model.body(name).id for name in names], device=self.device)

    def describe(
        self, terms: Sequence[tuple[str, int, float]], critic_dim: int, symmetry: Symmetry | None, **more: object
    ) -> EnvSpec:
        """Builds the task's spec. `terms` lists the actor's observation in order, as name, size and scale."""
        kp, kv, torque = zip(*robot.MOTORS, strict=True)
        return EnvSpec(
            obs_dim=sum(size for _, size, _ in terms),
            critic_obs_dim=critic_dim,
            action_low=[-1.0] * JOINT_COUNT,
            action_high=[1.0] * JOINT_COUNT,
            symmetry=symmetry,
            deployment={
                "control_hz": robot.CONTROL_HZ,
                "observation": [{"name": name, "size": size, "scale": scale} for name, size, scale in terms],
                "joint_names": robot.JOINTS,
                "standing_pose": robot.STANDING_POSE,
                "action_scale": self.action_scale,
                "joint_target": "standing_pose + action_scale * action",
                "kp": kp,
                "kv": kv,
                "torque_limit": torque,
                **more,
            },
        )

    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor, **fresh: Tensor) -> State:
        choices = self._options.randomize.action_delay + 1
        self.restart(mask, actions=0.0, delay=((self.uniform() + 1) / 2 * choices).long() % choices, **fresh)
        return self.simulator.place(mask, qpos, qvel)

    def actuate(self, action: Tensor) -> tuple[State, Tensor]:
        """Steps the simulator, and returns its state and the squared change of the action."""
        self.tick()
        randomize, before = self._options.randomize, self.state["actions"]
        change = (action - before[:, 0]).square().sum(dim=1)
        actions = torch.cat((action[:, None], before[:, :-1]), dim=1)
        self.set_state(actions=actions)
        due = actions.take_along_dim(self.state["delay"][:, None, None], dim=1)[:, 0]
        kick = None
        if randomize.push_speed:
            kick = self.uniform(2) * randomize.push_speed * (self.uniform(1).abs() < _PUSH_CHANCE)
        return self.simulator.step(self.standing + self.action_scale * due, kick), change

    def reward(self, terms: Mapping[str, Tensor], weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the step's reward and the metrics, which are each term's part in it and the simulator's own."""
        parts = torch.stack([terms[name] for name in self._terms]) * (weights[:, None] / robot.CONTROL_HZ)
        means = parts.nanmean(dim=1)
        metrics = {f"reward/{name}": mean for name, mean in zip(self._terms, means, strict=True)}
        if self.simulator.overflows is not None:
            metrics[CONTACT_OVERFLOWS] = self.simulator.overflows
        return parts.sum(dim=0), metrics

    def state_dict(self) -> dict[str, Tensor]:
        counted = {} if self.simulator.overflows is None else {"overflows": self.simulator.overflows}
        return super().state_dict() | {"simulator": self.simulator.save()} | counted

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        self.simulator.restore(state["simulator"])
        # Checkpoints of format 1 have no count.
        if self.simulator.overflows is not None and "overflows" in state:
            self.simulator.overflows.copy_(state["overflows"])

    def render(self) -> Tensor:
        if self._renderer is None:
            self._renderer = mujoco.Renderer(robot.build_model(self._options.model_file, visible=True), 480, 640)
        data, camera = mujoco.MjData(self._renderer.model), mujoco.MjvCamera()
        data.qpos = self.simulator.state().qpos[0].numpy(force=True)
        mujoco.mj_forward(self._renderer.model, data)
        camera.lookat, camera.distance, camera.azimuth, camera.elevation = (*data.qpos[:2], 0.7), 2.5, 135, -15
        self._renderer.update_scene(data, camera)
        return torch.from_numpy(self._renderer.render())

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
