"""Rebuilds a stored policy's task, on this machine, and plays it."""

import contextlib
from dataclasses import replace
from pathlib import Path

import torch

from mpstrain.contract.config import keys
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.registry import find_simulator, find_task
from mpstrain.contract.config.settings import Training
from mpstrain.contract.report.records import Evaluation
from mpstrain.devices import routing
from mpstrain.env import Context
from mpstrain.host import limits
from mpstrain.results import video
from mpstrain.results.evaluate import controller, evaluate
from mpstrain.results.snapshot import Snapshot
from mpstrain.tasks import loader

_MAX_ENVS = 64


def play(
    snapshot: Snapshot,
    overrides: dict[str, object],
    episodes: int,
    seed: int,
    max_steps: int,
    film: Path | None,
) -> Evaluation:
    """Plays the policy, on the CPU wherever the task allows it. `overrides` are `env.*` keys."""
    if other := [key for key in overrides if not key.startswith("env.")]:
        raise invalid(f"{other[0]} has no effect on playing. Only env.* keys can be changed.")
    run = snapshot.header.run
    stored = run.config()
    task = find_task(stored.task)
    # A built-in task is the same on each of its simulators, so it plays on its default for the host.
    config = replace(stored, training=Training(), simulator=stored.simulator if task.pattern else None)
    simulator = find_simulator(config.simulator_for(cuda=False))
    route = routing.route(config, "cpu" if simulator.on_host or "cpu" in simulator.learners else "cuda:0")
    routing.bind(route)
    given = {key: value for key, value in config.env.items() if key in run.given} | overrides
    if film:
        video.choose_gl()
        given |= task.video_keys
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    options = keys.defaults_beneath(given, loader.prepare(run.task, run.origin), run.not_given()) | given
    context = Context(
        num_envs=1 if film else min(episodes, _MAX_ENVS),
        seed=seed,
        device=torch.device(route.collector_device),
        simulator=route.simulator,
        threads=limits.cpu_count(),
        simulator_options=route.options,
    )
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(contextlib.closing(loader.build_environment(config.task, options, context)))
        trained, found = ((spec.obs_dim, spec.action_dim) for spec in (snapshot.header.spec, environment.spec))
        if trained != found:
            raise invalid(f"the policy has {trained} observations and actions, but the task now has {found}.")
        capture = stack.enter_context(video.Recorder(environment, film)).capture if film else None
        act = controller(snapshot.policy(), snapshot.header.spec).to(context.device)
        every_env = torch.ones(context.num_envs, dtype=torch.bool, device=context.device)
        return evaluate(environment, act, every_env, episodes, max_steps, capture)
