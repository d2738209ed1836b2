"""What the probe concludes when the learner and the collector fare differently, or the daemon's PIDs are not ours.

The simulated GPU treats both processes alike, and a PID namespace needs root. So here the driver, the daemon and the
collector are stand-ins in this process.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from mpstrain.api.errors import MpstrainError, ProbeRefused, Reason
from mpstrain.config.schema import Training
from mpstrain.cuda import libcuda, nvml
from mpstrain.mps import discovery, probe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="MPS needs Linux")

GPU, OTHER_GPU = "A" * 32, "B" * 32
LEARNER, COLLECTOR, SERVER, OTHER_SERVER, STRANGER = range(101, 106)


class StandInCollector:
    def __init__(self, context):
        self.context, self.closed = context, False

    def submit(self, *_):
        return SimpleNamespace(result=lambda _: self.context)

    def close(self, *_):
        self.closed = True


class StandInControl:
    directory, socket = Path("stand-in"), Path("stand-in/control")

    def __init__(self, clients):
        self._clients = clients

    def servers(self):
        return list(self._clients)

    def clients(self, server):
        return self._clients[server]


@pytest.fixture
def stand_ins(monkeypatch):
    """`prove` runs the probe on a machine as described, and leaves its `collector` here."""
    machine = SimpleNamespace()

    def prove(clients, *, same_namespace=True, under_mps=(True, True), gpus=(GPU, GPU), learner_error=None):
        learner, collector = map(libcuda.Context, (LEARNER, COLLECTOR), gpus, under_mps)
        machine.collector = StandInCollector(collector)
        monkeypatch.setattr(nvml, "list_gpus", lambda: [nvml.Gpu(GPU, "stand-in")])
        monkeypatch.setattr(libcuda, "driver_version", lambda: (99, 0))
        monkeypatch.setattr(libcuda, "open_context", lambda _: learner_error or learner)
        monkeypatch.setattr(
            discovery, "find_daemon", lambda _: discovery.Daemon(StandInControl(clients), "stand-in", {})
        )
        monkeypatch.setattr(probe, "server_process", lambda _: object() if same_namespace else None)
        with mock.patch.dict(os.environ, clear=True):
            return probe.prove(Training(), None, lambda: machine.collector).evidence

    machine.prove = prove
    return machine


def test_the_server_that_lists_both_processes_is_the_one_that_is_proved(stand_ins):
    evidence = stand_ins.prove({OTHER_SERVER: [STRANGER], SERVER: [COLLECTOR, STRANGER, LEARNER]})
    assert (evidence.validated, evidence.server_pid, stand_ins.collector.closed) == (True, SERVER, False)


def test_across_pid_namespaces_the_attribute_and_a_count_of_two_clients_are_enough(stand_ins):
    evidence = stand_ins.prove({SERVER: [7, 8]}, same_namespace=False)
    assert (evidence.validated, evidence.checks["clients"]) == (True, "unavailable")


def test_a_server_that_is_not_ready_for_the_learner_alone_is_worth_another_attempt(stand_ins):
    with pytest.raises(MpstrainError) as raised:
        stand_ins.prove({SERVER: [COLLECTOR]}, learner_error=libcuda.CudaError(807, "not ready"))
    assert (raised.value.reason, raised.value.exit_code, stand_ins.collector.closed) == (Reason.MPS_LOST, 1, True)


BOTH = {SERVER: [LEARNER, COLLECTOR]}
# The machine, the check that fails, and the reason.
REFUSED = {
    "only-the-learner-listed": ({"clients": {SERVER: [LEARNER, STRANGER]}}, "clients", Reason.NOT_ATTACHED),
    "only-the-collector-listed": ({"clients": {SERVER: [COLLECTOR]}}, "clients", Reason.NOT_ATTACHED),
    "a-server-each": ({"clients": {SERVER: [LEARNER], OTHER_SERVER: [COLLECTOR]}}, "clients", Reason.NOT_ATTACHED),
    "learner-outside-mps": ({"clients": BOTH, "under_mps": (False, True)}, "attribute", Reason.NOT_ATTACHED),
    "collector-outside-mps": ({"clients": BOTH, "under_mps": (True, False)}, "attribute", Reason.NOT_ATTACHED),
    "learner-on-another-gpu": ({"clients": BOTH, "gpus": (OTHER_GPU, GPU)}, "context", Reason.GPU_MISMATCH),
    "collector-on-another-gpu": ({"clients": BOTH, "gpus": (GPU, OTHER_GPU)}, "context", Reason.GPU_MISMATCH),
    "one-foreign-client": ({"clients": {SERVER: [7]}, "same_namespace": False}, "clients", Reason.NOT_ATTACHED),
    "foreign-pids-and-no-attribute": (
        {"clients": BOTH, "same_namespace": False, "under_mps": (None, None)},
        "clients",
        Reason.NOT_ATTACHED,
    ),
}


@pytest.mark.parametrize(("machine", "check", "reason"), REFUSED.values(), ids=REFUSED)
def test_anything_short_of_proof_for_both_processes_is_refused_and_ends_the_collector(
    stand_ins, machine, check, reason
):
    with pytest.raises(ProbeRefused) as refusal:
        stand_ins.prove(**machine)
    evidence = refusal.value.evidence
    assert (refusal.value.reason, evidence.checks[check], evidence.validated) == (reason, "failed", False)
    assert stand_ins.collector.closed


@pytest.mark.parametrize("differs", ["st_uid", "st_dev", "st_ino", "st_mtime_ns"])
def test_sockets_that_differ_in_one_respect_are_of_different_daemons(monkeypatch, differs):
    """Two pods that start together make their sockets in one tick of the clock, each as inode 6 of its own tmpfs."""
    first = {"st_uid": 65532, "st_dev": 71, "st_ino": 6, "st_mtime_ns": 1798552874834909979}
    stand_in_sockets = {"first": first, "second": first | {differs: first[differs] + 1}}
    monkeypatch.setattr(discovery, "_examine", lambda socket: SimpleNamespace(**stand_in_sockets[socket.name]))
    assert discovery.identity(Path("first")) != discovery.identity(Path("second"))
