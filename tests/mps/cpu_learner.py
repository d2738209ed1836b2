"""The real probe, watch and run loop, with the learner on the CPU: torch cannot train on the simulated GPU."""

import sys

from mpstrain.contract import keys
from mpstrain.contract.config import TrainRequest
from mpstrain.devices.routing import route
from mpstrain.mps.probe import prove
from mpstrain.runtime import session
from mpstrain.runtime.processes import Processes
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.signals import StopRequest


def start(config, spawn):
    proof = prove(config.training, "torch", spawn)
    return Processes(proof.collector, route(config, "cpu"), proof.evidence, proof.watch)


if __name__ == "__main__":
    settings = keys.parse_assignments([word for word in sys.argv[1:] if "=" in word and not word.startswith("-")])
    request = TrainRequest("pendulum", overrides=settings | {"training.cuda_process_sharing": "mps"})
    sys.exit(session.train(request, Reporter(), StopRequest(), start))
