"""Rebuilds a stored policy's task, on this machine, and plays it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from mpstrain.env import Context, Environment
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
    if film:
        video.choose_gl()
    worlds, task_keys = (1, find_task(snapshot.header.run.task).video_keys) if film else (min(episodes, _MAX_ENVS), {})

    def fixed(options: Mapping[str, object]) -> dict[str, object]:
        return {**task_keys, **(_holding(command, options) if command else {})}

    with contextlib.ExitStack() as stack:
        environment, device = stack.enter_context(_rebuilt(snapshot, overrides, fixed, worlds, seed, named))
        capture = None
        if film:
            recorder = stack.enter_context(video.Recorder(film, environment.spec.deployment.get("control_hz", 30)))
            capture = partial(recorder.capture, environment)
        act = LoadedPolicy(snapshot.policy(), snapshot.header.spec).to(device)
        return evaluate(
            environment, act, torch.ones(worlds, dtype=torch.bool, device=device), episodes, max_steps, capture
        )


def steer(
    snapshot: Snapshot,
    overrides: dict[str, object],
    seed: int,
    max_steps: int | None,
    command: Sequence[float] | None,
    named: str | None,
) -> None:
    """Plays the policy in MuJoCo's viewer, from this `command` on."""
    # This imports a window system's library.
    from mpstrain.results.viewer import view

    def fixed(options: Mapping[str, object]) -> dict[str, object]:
        if command or "env.commands.vx" in options:
            return {"env.commands.seconds": None, "env.episode_seconds": 10**6} | _taking_over(options)
        return {}

    with _rebuilt(snapshot, overrides, fixed, 1, seed, named) as (environment, _):
        view(environment, LoadedPolicy(snapshot.policy(), snapshot.header.spec), [*(command or (0.0,) * 3)], max_steps)


@contextlib.contextmanager
def _rebuilt(
    snapshot: Snapshot,
    overrides: dict[str, object],
    fixed: Callable[[Mapping[str, object]], Mapping[str, object]],
    worlds: int,
    seed: int,
    named: str | None,
) -> Iterator[tuple[Environment, torch.device]]:
    """`fixed` is given the task's keys, and returns those that this way of playing needs."""
    if other := [key for key in overrides if not key.startswith("env.")]:
        raise invalid(f"{other[0]} has no effect on playing. Only env.* keys can be changed.")
    run = snapshot.header.run
    if named not in (None, run.task):
        raise invalid(f"--task is {named}, and this policy is of {run.task!r:.200}. Name that one.")
    task = find_task(run.task)
    given = {key: value for key, value in run.env.items() if key in run.given} | overrides
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    loaded = LoadedTask(run.task, inputs.for_playing(run, snapshot.directory, overrides, is_named=bool(named)))
    facts = loaded.facts
    options = facts.defaults_for(given, terms_off(facts.defaults) | run.not_given()) | given
    options |= fixed(options)
    # A robot's task is the same on each of its simulators, so it plays on its default for the host.
    request = Request(facts.like or run.task, simulator=run.simulator if task.pattern and not facts.like else None)
    simulator = find_simulator(request.simulator_for(cuda=False))
    route = routing.route(request, "cpu" if simulator.on_host or "cpu" in simulator.learners else "cuda:0")
    if facts.like or task.options:
        refuse_keys_with_no_effect(overrides, options, route.simulator)
    routing.bind(route)
    context = Context(
        num_envs=worlds,
        seed=seed,
        device=torch.device(route.collector_device),
        simulator=route.simulator,
        threads=resources.cpu_count(),
        simulator_options=route.options,
    )
    with contextlib.closing(loaded.build(options, context)) as environment:
        loaded.inputs(options)
        if not (named or overrides):
            check_same_robot(snapshot.header.spec, environment)
        trained, found = ((spec.obs_dim, spec.action_dim) for spec in (snapshot.header.spec, environment.spec))
        if trained != found:
            raise invalid(f"the policy has {trained} observations and actions, but the task now has {found}.")
        yield environment, context.device


def _holding(command: Sequence[float], options: Mapping[str, object]) -> dict[str, object]:
    ranges = {name: [value, value] for name, value in zip(("vx", "vy", "yaw_rate"), command, strict=True)}
    held = keys.flatten({"env.commands": ranges | {"standing_share": 0, "zero_share": 0, "min_speed": 0}})
    return held | _taking_over(options)


def _taking_over(options: Mapping[str, object]) -> dict[str, object]:
    """Returns the keys under which no term of the user's draws the velocity command."""
    if "env.commands.vx" not in options:
        raise invalid("--command is for a task that follows velocity commands, and this one does not. Remove it.")
    return {"env.events.command": False} if "env.events.command" in options else {}
