"""Configs for the tests that take a part of the trainer by itself."""

from mpstrain.config.config import Config, WorkingDirectory
from mpstrain.config.request import Request
from mpstrain.config.resolve import TaskFacts, resolve


def plain(task, algorithm=None, simulator=None, keys=None):
    """These keys over the plain defaults, with no recipe."""
    request = Request(task, algorithm, simulator, keys or {})
    return Config(
        task, request.likely_algorithm(), request.simulator_for(cuda=False), request.check(), given=[*request.overrides]
    )


def resolved(request, stored=None, simulator="torch", *, gpu=False, task=None, init_from=None):
    device = "cuda:0" if gpu else "cpu"
    return resolve(
        request,
        stored,
        task or TaskFacts(),
        simulator=simulator,
        device=device,
        init_from=init_from,
        started_in=WorkingDirectory.here(),
    )
