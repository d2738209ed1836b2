"""Rebuilds a stored policy's task, on this machine, and plays it."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from mpstrain.config import keys
from mpstrain.config.keys import invalid
from mpstrain.config.registry import find_simulator, find_task
from mpstrain.config.request import Request
from mpstrain.config.resolve import refuse_keys_with_no_effect
from mpstrain.config.task_options import terms_off
from mpstrain.cuda import routing
from mpstrain.env import Context
from mpstrain.host import resources
from mpstrain.results import video
from mpstrain.results.evaluate import LoadedPolicy, Played, evaluate
from mpstrain.run import inputs
from mpstrain.run.snapshot import Snapshot
from mpstrain.tasks.checks import check_same_robot
from mpstrain.tasks.loader import LoadedTask

_MAX_ENVS = 64


def play(
    snapshot: Snapshot,
    overrides: dict[str, object],
    episodes: int,
    seed: int,
    max_steps: int | None,
    film: Path | None,
    command: Sequence[float] | None = None,
    named: str | None = None,
) -> Played:
    """Plays the policy, on the CPU wherever the task allows it. `overrides` are `env.*` keys.

    With a `command`, every episode has that one from its start to its end. A task that the user has `named` is
    taken as it is here, and not as the run holds it.
    """
    if other := [key for key in overrides if not key.startswith("env.")]:
        raise invalid(f"{other[0]} has no effect on playing. Only env.* keys can be changed.")
    run = snapshot.header.run
    if named not in (None, run.task):
        raise invalid(f"--task is {named}, and this policy is of {run.task!r:.200}. Name that one.")
    task = find_task(run.task)
    given = {key: value for key, value in run.env.items() if key in run.given} | overrides
    if film:
        video.choose_gl()
        given |= task.video_keys
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    loaded = LoadedTask(run.task, inputs.for_playing(run, snapshot.directory, overrides, is_named=bool(named)))
    facts = loaded.facts
    options = facts.defaults_for(given, terms_off(facts.defaults) | run.not_given()) | given
    if command:
        options |= _holding(command, options)
    # A robot's task is the same on each of its simulators, so it plays on its default for the host.
    request = Request(facts.like or run.task, simulator=run.simulator if task.pattern and not facts.like else None)
    simulator = find_simulator(request.simulator_for(cuda=False))
    route = routing.route(request, "cpu" if simulator.on_host or "cpu" in simulator.learners else "cuda:0")
    if facts.like or task.options:
        refuse_keys_with_no_effect(overrides, options, route.simulator)
    routing.bind(route)
    context = Context(
        num_envs=1 if film else min(episodes, _MAX_ENVS),
        seed=seed,
        device=torch.device(route.collector_device),
        simulator=route.simulator,
        threads=resources.cpu_count(),
        simulator_options=route.options,
    )
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(contextlib.closing(loaded.build(options, context)))
        loaded.inputs(options)
        if not (named or overrides):
            check_same_robot(snapshot.header.spec, environment)
        trained, found = ((spec.obs_dim, spec.action_dim) for spec in (snapshot.header.spec, environment.spec))
        if trained != found:
            raise invalid(f"the policy has {trained} observations and actions, but the task now has {found}.")
        capture = None
        if film:
            recorder = stack.enter_context(video.Recorder(film, environment.spec.deployment.get("control_hz", 30)))
            capture = partial(recorder.capture, environment)
        act = LoadedPolicy(snapshot.policy(), snapshot.header.spec).to(context.device)
        every_env = torch.ones(context.num_envs, dtype=torch.bool, device=context.device)
        return evaluate(environment, act, every_env, episodes, max_steps, capture)


def _holding(command: Sequence[float], options: Mapping[str, object]) -> dict[str, object]:
    if "env.commands.vx" not in options:
        raise invalid("--command is for a task that follows velocity commands, and this one does not. Remove it.")
    ranges = {name: [value, value] for name, value in zip(("vx", "vy", "yaw_rate"), command, strict=True)}
    return keys.flatten({"env.commands": ranges | {"standing_share": 0, "zero_share": 0, "min_speed": 0}})
