"""What a pack counts on the GPU. On the simulated one a context takes 300 MiB, and allocations are torch's own."""

import re

import pytest

from mpstrain.api.errors import InputError
from mpstrain.api.report import ProcessSharing
from mpstrain.cuda import nvml
from mpstrain.host.resources import Needs, Wish
from mpstrain.training.member import Member
from mpstrain.training.pack_memory import MemoryBroker
from tests.programs import summary, training

pytestmark = pytest.mark.slow

TASK = """
import torch
from mpstrain.tasks.pendulum import Pendulum

def task(context, scratch_mib=0):
    class Task(Pendulum):
        def step(self, action):
            torch.empty(scratch_mib * 2**20, dtype=torch.uint8, device=action.device)
            return super().step(action)
    return Task(context)
"""
EAGER = {"algo.algo_params.use_compile": False}


def train(machine, folder, memory_mib, settings, *flags, code=0):
    (folder / "own.py").write_text(TASK)
    words = *training(folder / "pack", EAGER | settings, task="own:task"), *flags
    return machine.mpstrain(*words, env={"SIMULATED_MEMORY_MIB": memory_mib}, cwd=folder, code=code).stderr


# A member's two contexts and its kernels take 856 MiB, and each case adds well over 400 MiB.
@pytest.mark.parametrize("large", [{"env.scratch_mib": 1000}, {"algo.batch_size": 2**16}], ids=["step", "update"])
def test_members_whose_work_does_not_fit_beside_their_contexts_are_refused(null_gpu, tmp_path, large):
    said = train(null_gpu, tmp_path, 2500, large, "--sweep=seed=1,2", code=2).splitlines()[-1]
    assert re.match(r"InsufficientMemory: 2 members .* on the GPU, and 2,621,440,000 are free. 1 of them would", said)


def test_measuring_changes_nothing_that_a_member_learns(gpu, tmp_path):
    settings = {"algo.seed": 1, "training.threads": 1}
    train(gpu, tmp_path, 2500, {"training.threads": 1}, "--sweep=seed=1")
    gpu.mpstrain(*training(tmp_path / "alone", EAGER | settings, task="own:task"), cwd=tmp_path)
    assert summary(tmp_path / "pack/seed-1")["policy_sha256"] == summary(tmp_path / "alone")["policy_sha256"]


class StandInMember(Member):
    def __init__(self, gpu):
        super().__init__("stand-in", None, None)
        self.report = self.report.model_copy(update={"cuda_process_sharing": ProcessSharing(learner_gpu_uuid=gpu)})
        self.wish = Wish(Needs(0, 30), None, 100)

    def decide(self, decision):
        assert decision is False


def test_a_member_that_starts_later_waits_until_the_gpu_really_has_room(monkeypatch):
    gpu = "A" * 32
    free, (first, later) = {gpu: 80}, (StandInMember(gpu), StandInMember(gpu))
    monkeypatch.setattr(nvml, "free_memory", lambda: free)
    broker, running = MemoryBroker({gpu: 100}), {}

    def is_granted(member, free_now):
        running[member], free[gpu] = None, free_now
        broker.share([*running])
        return member.granted is not None

    assert is_granted(first, 80)
    assert not is_granted(later, 59)
    first.report = first.report.model_copy(update={"first_iteration": 0})
    assert not is_granted(later, 29)
    assert is_granted(later, 30)


def test_members_count_only_against_their_own_gpu(monkeypatch):
    free = {"A" * 32: 60, "B" * 32: 30}
    monkeypatch.setattr(nvml, "free_memory", lambda: free)
    members = [StandInMember(letter * 32) for letter in "ABA"]
    MemoryBroker(free).share(members)
    assert all(member.granted for member in members)
    with pytest.raises(InputError, match="2 members need at least 60 bytes"):
        MemoryBroker(free).share([StandInMember(letter * 32) for letter in "ABB"])
