"""Against what the machine can do at best."""

import copy
import tempfile
import time
from pathlib import Path
from statistics import median

import mujoco
import numpy as np
import torch
from mujoco import rollout
from torch.utils.flop_counter import FlopCounterMode

from mpstrain.algorithms.agent import make_agent
from mpstrain.algorithms.updater import Updater
from mpstrain.cli.bench import replay
from mpstrain.config.request import Request
from mpstrain.cuda.device import use_device
from mpstrain.cuda.routing import route
from mpstrain.env import Context
from mpstrain.host import shared_memory
from mpstrain.host.resources import cpu_count
from mpstrain.replay.layout import RowLayout
from mpstrain.robots.robot import SUBSTEPS
from mpstrain.run import scalars
from mpstrain.run.directory import RunDirectory
from mpstrain.run.inputs import for_training
from mpstrain.tasks.loader import build_environment
from mpstrain.training.collector import Collector
from mpstrain.training.learner import Learner
from tests.benchmarks.memory import Shapes
from tests.configs import plain, resolved
from tests.programs import mpstrain

# Iterations that are left out of a median.
_WARM = 40


def seconds(work, *args):
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def fastsac_update():
    """The paper's networks, in float32 on one thread. The limit counts the actor's step every fourth update."""
    device, figures = use_device("cpu", threads=1), {}
    rows, square = torch.randn(4 * 256, RowLayout(Shapes.spec).width), torch.randn(1024, 1024)
    for name, compiled in (("eager", False), ("compiled", True)):
        keys = {"algo.batch_size": 256, "algo.updates_per_step": 4, "algo.algo_params.precision": "float32"}
        config = plain("g1_walk_flat", "fastsac", None, keys | {"algo.algo_params.use_compile": compiled})
        updater = Updater(make_agent(config, Shapes.spec, device), Shapes.spec, device)
        gather = rows.detach
        updater.prepare([gather])
        if not compiled:
            with FlopCounterMode(display=False) as counter:
                updater.train(gather, 0)
        # In turns, so that both meet the same machine.
        times = [(seconds(updater.train, gather, i) / 4, seconds(torch.mm, square, square)) for i in range(25)][5:]
        update, product = (median(column) for column in zip(*times, strict=True))
        rate = 2 * 1024**3 / product
        share = counter.get_total_flops() / 4 / rate / update
        figures[name] = {"update_ms": 1000 * update, "gflop_per_s": rate / 1e9, "share_of_limit": share}
    return figures | {"gflop_per_update": counter.get_total_flops() / 4e9}


def walk_steps(worlds=128, steps=100):
    """The peer replays the very states and controls that the task met, in one call. So the worlds are all alike."""
    device, threads, rates = use_device("cpu", threads=1), cpu_count(), {"ours": [], "rollout": []}
    context = Context(num_envs=worlds, seed=0, device=device, simulator="mujoco", threads=threads)
    walk = build_environment("g1_walk_flat", {"env.randomize.enabled": False}, context)
    model = copy.copy(walk.robot_model.model)
    model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE
    walk.reset(torch.ones(worlds, dtype=torch.bool))
    batch, data = walk.simulator._batch, [mujoco.MjData(model) for _ in range(threads)]

    @torch.no_grad()
    def step(action):
        result = walk.step(action)
        if (ended := result.terminated | result.truncated).any():
            walk.reset(ended)

    with rollout.Rollout(nthread=threads) as pool:
        for _ in range(5):
            met, spent = [], 0
            for action in torch.rand(steps, worlds, 29) - 0.5:
                state = (
                    np.concatenate((batch.time[:, None], batch.qpos, batch.qvel), axis=1),
                    batch.qacc_warmstart.copy(),
                )
                spent += seconds(step, action)
                met.append(
                    (*state, np.repeat((walk.robot_model.standing_pose + action.numpy())[:, None], SUBSTEPS, axis=1))
                )
            states, warm, controls = (np.concatenate(part).astype(np.float64) for part in zip(*met, strict=True))
            bare = seconds(lambda a=states, b=controls, c=warm: pool.rollout(model, data, a, b, initial_warmstart=c))
            rates["ours"].append(worlds * steps / spent)
            rates["rollout"].append(worlds * steps / bare)
    ours, theirs = map(median, rates.values())
    return {"threads": threads, "ours_per_s": ours, "rollout_per_s": theirs, "share": ours / theirs}


def walking(worlds, iterations):
    keys = {"algo.num_envs": worlds, "algo.max_iterations": iterations, "training.device": "cpu", "training.threads": 2}
    return Request("g1_walk_flat", "fastsac", None, keys | {"training.no_play": True, "training.export_onnx": False})


def sides_alone(request):
    """The collector's and the learner's milliseconds for an iteration, as they take turns in one process."""
    with tempfile.TemporaryDirectory() as folder:
        run, descriptor = resolved(request, None, "mujoco"), shared_memory.create()
        on_the_cpu = route(run.request(), "cpu")
        collector = Collector(run.task, run.algo.seed, on_the_cpu, for_training(run.task, None, None, None))
        collector.start(run, on_the_cpu, 1, descriptor)
        learner = Learner(run, collector.spec(), torch.device("cpu"), descriptor, RunDirectory(Path(folder)))
        learner.updater.prepare(learner.pipeline.gathers)

        def learn():
            learner.train()
            learner.commit()
            learner.publish_weights()

        turns = [
            (seconds(collector.collect, k + 1, learner.random_until, False), seconds(learn))
            for k in range(run.algo.max_iterations)
        ]
    return [1000 * median(side) for side in zip(*turns[_WARM:], strict=True)]


def overlap():
    """The walking recipe, with as many worlds as give the collector the learner's work on this machine."""
    worlds, rounds = 128, []
    for _ in range(2):
        collecting, learning = sides_alone(walking(worlds, 2 * _WARM))
        worlds = round(worlds * learning / collecting)
    request = walking(worlds, 4 * _WARM)
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            mpstrain("train", *request.argv(), f"training.log_dir={folder}")
            points = list(scalars.read_points(Path(folder)).values())[_WARM:]
        rounds.append((*sides_alone(request), median(point["time/iteration_ms"] for point in points)))
    collecting, learning, whole = map(median, zip(*rounds, strict=True))
    return {
        "worlds": worlds,
        "collector_ms": collecting,
        "learner_ms": learning,
        "iteration_ms": whole,
        "ratio": whole / max(collecting, learning),
    }


def replay_tick():
    return [replay.measure("cpu", rows, 32_768, 2048, 50) for rows in (102_400, 1_048_576)]
