"""What one iteration of the learner asks of a GPU, counted on the simulated one with null kernels.

FLOP are those of the matmuls. For the bytes, each kernel reads or writes each of its tensors once, and has no cache.
"""

import collections
import json
import math
import re
import sys
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from mpstrain.algorithms.agent import make_agent
from mpstrain.algorithms.updater import Updater
from mpstrain.cli.bench.sharing import WORKLOADS
from mpstrain.config.request import Request
from mpstrain.env import Context
from mpstrain.replay.memory import Shape
from mpstrain.replay.pipelines import open_pipeline
from mpstrain.tasks.loader import build_environment
from tests.configs import resolved
from tests.mps.machine import workstation
from tests.testbed import drivers
from tests.testbed.cache import REPOSITORY
from tests.testbed.drivers import counts

GPU = torch.device("cuda", 0)
_GATHERS = (torch.ops.aten.index_select, torch.ops.aten.index)


def _bytes(*tensors):
    """A dimension that is broadcast is read once."""
    return sum(
        tensor.element_size() * math.prod(length for axis, length in enumerate(tensor.shape) if tensor.stride(axis))
        for tensor in tree_leaves(tensors)
        if isinstance(tensor, torch.Tensor)
    )


def _traffic(kernel, args):
    """A kernel that joins independent ones has a branch for each, and each reads its tensors for itself."""
    tensors = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    head, *branches = re.split(r"\n    (?:el)?if pid ", Path(kernel.filename).read_text())
    return sum(
        _bytes(tensors[name]) * (2 if name.startswith("in_out") else 1)
        for code in branches or [head]
        for name in set(re.findall(r"\b(?:in|out|in_out|ws)_ptr\d*", code)) & tensors.keys()
    )


class Tally(TorchDispatchMode):
    """Lists the kernels that are launched while it is entered: torch's own, and those that Inductor has generated."""

    def __init__(self):
        super().__init__()
        self.entries = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with counts.of_this_process() as used:
            result = op(*args, **(kwargs or {}))
        if used["launches"]:
            formula = flop_registry.get(op.overloadpacket)
            # A gather reads only the rows that it writes.
            read = _bytes(result if op.overloadpacket in _GATHERS else args)
            amounts = {"nodes": used["launches"], "bytes": read + _bytes(result)}
            amounts["flop"] = formula(*args, out_val=result) if formula else 0
            self.entries.append(("matmuls" if formula else "other", str(op), amounts))
        return result

    def run(self, work):
        launch = CachingAutotuner.run

        def note_and_launch(kernel, *args, **kwargs):
            self.entries.append(("generated", kernel.fn.__name__, {"nodes": 1, "bytes": _traffic(kernel, args)}))
            return launch(kernel, *args, **kwargs)

        with mock.patch.object(CachingAutotuner, "run", note_and_launch), self:
            work()
        return self.entries


def kernels_of_an_iteration(config, spec):
    """Returns the kind, the name and the amounts of each, for an iteration that begins with the actor's turn."""
    updater = Updater(make_agent(config, spec, GPU), spec, GPU)
    (gather,) = open_pipeline("gpu_resident", Shape.of(config, spec), updater.agent.sampling(), 0, GPU).gathers
    updater.prepare([gather])
    assert updater.execution().compiled and updater.execution().cuda_graph, updater.execution().fallback
    with counts.of_this_process() as used:
        updater.train(gather, 0)
    # A graph's replay runs no Python, so the same iteration is done once more without it.
    entries = Tally().run(lambda: updater._iterate(gather, updater._actor_turns(0)))
    assert sum(amounts["nodes"] for *_, amounts in entries) == used["graph_nodes"]
    return entries


def _figures(task, algorithm, keys):
    config = resolved(Request(task, algorithm, None, keys), None, "mjwarp", gpu=True)
    on_the_host = Context(num_envs=1, seed=0, device=torch.device("cpu"), simulator="mujoco")
    total, nodes = collections.Counter(), collections.Counter()
    for kind, _, amounts in kernels_of_an_iteration(config, build_environment(task, config.env, on_the_host).spec):
        total.update(amounts)
        nodes[kind] += amounts["nodes"]
    return {"nodes": total["nodes"], "of_each_kind": nodes, "gflop": total["flop"] / 1e9, "gb": total["bytes"] / 1e9}


def _count(task, algorithm, keys):
    with workstation(drivers.simulated_driver()) as machine:
        words = "-m", __name__, json.dumps([task, algorithm, keys])
        return json.loads(machine.run_torch("null").mpstrain(*words, program=[sys.executable], cwd=REPOSITORY).stdout)


def learner_counts():
    published = WORKLOADS["walking"]
    return {
        "default": _count("g1_walk_flat", "fastsac", {}),
        "published_walking": _count(published.task, published.algorithm, dict(published.keys)),
    }


if __name__ == "__main__":
    print(json.dumps(_figures(*json.loads(sys.argv[1]))))
