"""Runs a task from mjlab's registry as it is, with mjlab's own simulator, terms and curricula.

mjlab is written for on-policy training, where a finished environment restarts inside `step` and actions are unbounded.
Replay needs the observation from before that restart, and a squashed policy needs bounds, so this module supplies both.
mjlab is imported only when such a task is built, because it is optional and pins a MuJoCo of its own.
"""

import difflib
import importlib
import math
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch
from packaging.requirements import Requirement
from pydantic import PositiveFloat
from torch import Tensor

from mpstrain.config import keys
from mpstrain.config.config import derive_seed
from mpstrain.env import Context, Environment, EnvSpec, Observation, Step
from mpstrain.tasks.checks import refusal
from mpstrain.tasks.mjlab_config import with_keys

# mjlab scales its actions for a policy that starts as a standard Gaussian, and this is three of its deviations.
_DEFAULT_ACTION_LIMIT = 3.0
# mjlab hands its seed to Warp as a 32-bit integer.
_SEEDS = 2**31
_INSTALL = 'Run `pip install ".[mjlab]"` in mpstrain\'s checkout, in an environment of its own.'


class Options(keys.Settings):
    """These `env.*` keys are ours. Every other one names a field of mjlab's config."""

    action_limit: PositiveFloat | None = None
    render_mode: Literal["rgb_array"] | None = None


def build(context: Context, task: str, given: Mapping[str, object]) -> Environment:
    own_keys = list(keys.known_keys(Options, "env."))
    options = keys.build(Options, {key: value for key, value in given.items() if key in own_keys}, "env.")
    fields = {key: value for key, value in given.items() if key not in own_keys}
    package, _, name = task.removeprefix("mjlab:").strip().rpartition(":")

    _check_installation(task)
    registry = _import_registry(task, package)
    if name not in (known := registry.list_tasks()):
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
        raise refusal(task, f"is not in mjlab's registry. {hint} For a task of your own, write mjlab:package:ID.")
    config, runner = with_keys(registry.load_env_cfg(name), fields, own_keys), registry.load_rl_cfg(name)
    _check_motion_files(task, config)
    if options.render_mode:
        _check_drawing(task)
    config.scene.num_envs = context.num_envs
    config.seed = derive_seed(context.seed, "world") % _SEEDS
    config.auto_reset = False

    try:
        inner = importlib.import_module("mjlab.envs").ManagerBasedRlEnv(
            config, device=str(context.device), render_mode=options.render_mode
        )
    except (ArithmeticError, AssertionError, AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        if not fields:
            raise
        complaint = f"cannot be built with these keys: {', '.join(fields)}. mjlab says: {error!r:.300}. Check them."
        raise refusal(task, complaint) from None
    limit = options.action_limit or runner.clip_actions or _DEFAULT_ACTION_LIMIT
    return Mjlab(task, inner, runner.obs_groups, limit)


class Mjlab(Environment):
    def __init__(self, task: str, inner: Any, groups: Mapping[str, Sequence[str]], action_limit: float) -> None:
        """`inner` is mjlab's environment, and `groups` names the groups of observations that each network sees."""
        self.inner = inner
        self._actor_groups = list(groups.get("actor", ["actor"]))
        critic_groups = [group for group in groups.get("critic", []) if group in inner.observation_manager.active_terms]
        self._critic_groups = [] if critic_groups == self._actor_groups else critic_groups
        actions = inner.action_manager.total_action_dim
        self.spec = EnvSpec(
            obs_dim=_size(task, inner, self._actor_groups),
            critic_obs_dim=_size(task, inner, self._critic_groups) or None,
            action_low=[-action_limit] * actions,
            action_high=[action_limit] * actions,
            deployment={
                "mjlab_version": metadata.version("mjlab"),
                "control_hz": round(1 / inner.step_dt, 6),
                "observation": _describe_observations(inner, self._actor_groups),
                "action": [_describe_action(inner, name) for name in inner.action_manager.active_terms],
            },
        )
        self._episode_metrics: dict[str, Tensor] = {}

    def reset(self, mask: Tensor) -> Observation:
        # Finding the indices waits for the device, as each of mjlab's own steps does.
        indices = mask.nonzero().flatten()
        if len(indices):
            has_played = bool(self.inner.episode_length_buf[indices].any())
            _, extras = self.inner.reset(env_ids=indices)
            # mjlab sums up an episode when it resets it, and the next step carries that to the log.
            self._episode_metrics = _metrics(extras) if has_played else {}
        return self._observation()

    def step(self, action: Tensor) -> Step:
        _, reward, terminated, timed_out, extras = self.inner.step(action)
        metrics, self._episode_metrics = self._episode_metrics | _metrics(extras), {}
        if self.inner.cfg.is_finite_horizon:
            terminated = terminated | timed_out
        return Step(
            observation=self._observation(), reward=reward, terminated=terminated, truncated=timed_out, metrics=metrics
        )

    def render(self) -> Tensor | None:
        frame = self.inner.render()
        return None if frame is None else torch.from_numpy(frame.copy())

    def close(self) -> None:
        self.inner.close()

    def _observation(self) -> Observation:
        def joined(groups: list[str]) -> Tensor:
            return torch.cat([self.inner.obs_buf[group] for group in groups], dim=1)

        return Observation(joined(self._actor_groups), joined(self._critic_groups) if self._critic_groups else None)


def _check_installation(task: str) -> None:
    """On a MuJoCo that it was not written for, mjlab imports and then fails deep inside a step."""
    try:
        installed = metadata.distribution("mjlab")
    except metadata.PackageNotFoundError:
        raise refusal(task, f"needs mjlab, which is not installed. {_INSTALL}") from None
    for needed in map(Requirement, installed.requires or ()):
        if needed.name not in ("mujoco", "mujoco-warp") or (needed.marker and not needed.marker.evaluate()):
            continue
        try:
            found = metadata.version(needed.name)
        except metadata.PackageNotFoundError:
            found = None
        if found is None or not needed.specifier.contains(found, prereleases=True):
            complaint = f"runs on mjlab {installed.version}, which needs {needed}, but {found or 'none'} is installed."
            raise refusal(task, f"{complaint} {_INSTALL}")


def _import_registry(task: str, package: str) -> Any:
    """Imports all that registers tasks. mjlab itself imports the packages that have an `mjlab.tasks` entry point."""
    try:
        # Imported first, mjlab would choose EGL, and then fail on a machine without it even if nothing is drawn.
        importlib.import_module("mujoco")
        importlib.import_module("mjlab.tasks")
    except ImportError as error:
        raise refusal(task, f"needs mjlab, which cannot be imported: {error}. {_INSTALL}") from None
    if package:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            complaint = f"needs the module {error.name}. Install it, or put its folder on PYTHONPATH."
            raise refusal(task, complaint) from None
    return importlib.import_module("mjlab.tasks.registry")


def _check_motion_files(task: str, config: Any) -> None:
    for name, command in config.commands.items():
        path = getattr(command, "motion_file", None)
        if path is not None and not Path(path).is_file():
            found = f"there is no file {path}" if path else "none is given"
            advice = f"Set env.commands.{name}.motion_file to an .npz file in mjlab's format."
            raise refusal(task, f"follows a motion, but {found}. {advice}")


def _check_drawing(task: str) -> None:
    mujoco = importlib.import_module("mujoco")
    try:
        mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), height=8, width=8).close()
    except Exception as error:
        advice = "MuJoCo needs EGL or OSMesa: `apt-get install libosmesa6`."
        raise refusal(task, f"cannot draw: {str(error).rstrip('.')}. {advice}") from None


def _size(task: str, inner: Any, groups: list[str]) -> int:
    """Returns the size of these groups of observations together. Raises InputError for one that is no vector."""
    shapes = inner.observation_manager.group_obs_dim
    for group in groups:
        if group not in shapes:
            found = f"has no group of observations called {group}, only {', '.join(shapes)}."
            raise refusal(task, f"{found} Name the policy's groups in `obs_groups` of the task's rl_cfg.")
        if not inner.observation_manager.group_obs_concatenate[group] or len(shapes[group]) != 1:
            found = f"has the observations {group} in the shape {shapes[group]}, and the networks take a vector."
            raise refusal(task, f"{found} Use a task without images, whose terms are concatenated and flat.")
    return sum(shapes[group][0] for group in groups)


def _metrics(extras: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: torch.as_tensor(value) for name, value in extras["log"].items()}


def _describe_observations(inner: Any, groups: list[str]) -> list[dict[str, object]]:
    manager, described = inner.observation_manager, []
    for group in groups:
        for name, shape in zip(manager.active_terms[group], manager.group_obs_term_dim[group], strict=True):
            term = manager.get_term_cfg(group, name)
            facts = {"clip": term.clip, "scale": term.scale, "history_length": term.history_length or None}
            given = {fact: value for fact, value in facts.items() if value is not None}
            described.append({"name": name, "size": math.prod(shape)} | given)
    return described


def _describe_action(inner: Any, name: str) -> dict[str, object]:
    """Describes one term of the action. Those that drive actuators ask for `offset + scale * action`."""
    actions = importlib.import_module("mjlab.envs.mdp.actions.actions")
    term = inner.action_manager.get_term(name)
    described: dict[str, object] = {"name": name, "size": term.action_dim, "type": type(term).__name__}
    if isinstance(term, actions.BaseAction):
        scale, offset = (torch.as_tensor(v).expand(inner.num_envs, term.action_dim) for v in (term.scale, term.offset))
        described |= {"targets": term.target_names, "scale": scale[0], "offset": offset[0]}
        if term.cfg.clip:
            described["clip"] = term.cfg.clip
    if isinstance(term, actions.JointPositionAction):
        described |= _gains(inner.sim.mj_model, [f"{term.cfg.entity_name}/{joint}" for joint in term.target_names])
    return described


def _gains(model: Any, joints: list[str]) -> dict[str, list[float]]:
    """Returns the gains of these joints' servos, or nothing if mjlab computes a joint's torque outside MuJoCo."""
    mujoco = importlib.import_module("mujoco")
    servos = {
        model.joint(actuator.trnid[0]).name: actuator
        for actuator in map(model.actuator, range(model.nu))
        if actuator.trntype[0] == mujoco.mjtTrn.mjTRN_JOINT and actuator.biasprm[1] < 0
    }
    if not servos.keys() >= set(joints):
        return {}
    return {
        "kp": [-servos[joint].biasprm[1] for joint in joints],
        "kv": [-servos[joint].biasprm[2] for joint in joints],
    }
