import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch

import mpstrain
from tests import programs
from tests.programs import TINY, started, summary
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import wait_until


@pytest.fixture(autouse=True)
def workstation(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", programs.environment())
    monkeypatch.chdir(tmp_path)


def process_state():
    return [signal.getsignal(number) for number in signal.valid_signals()], dict(os.environ), threading.active_count()


def test_a_run_trains_from_any_thread_leaves_the_process_as_it_was_and_its_policy_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(REPOSITORY / "docs/examples/reach")
    keys = TINY | {"training.export_onnx": True, "env": {"effort_cost": np.float32(0.5)}}
    before = process_state()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(mpstrain.train, task="reach_task:Reach", algorithm="fastsac", overrides=keys).result()
    assert process_state() == before
    (run,) = tmp_path.glob("runs/*")
    assert result == summary(run) | {"log_dir": str(run), "status": "completed"}
    assert "completed 25 iterations" in capsys.readouterr().err

    random = torch.get_rng_state()
    policy = mpstrain.load_policy(result["log_dir"])
    assert torch.equal(random, torch.get_rng_state())
    observations = torch.randn(5, policy.spec.obs_dim)
    (exported,) = onnxruntime.InferenceSession(run / "policy.onnx").run(None, {"observation": observations.numpy()})
    assert np.allclose(policy(observations), exported, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "reason", "said"),
    [
        (lambda: mpstrain.train("pendulum", overrides={"algo.lr": 1}), "InvalidConfig", "learning_rate"),
        (lambda: mpstrain.train("pendulum", overrides={"algo.seed": len}), "InvalidConfig", "cannot be <built-in"),
        (lambda: mpstrain.train(object()), "InvalidConfig", "%%writefile"),
        (lambda: mpstrain.train("absent:task"), "InvalidTask", "needs the module absent"),
        (lambda: mpstrain.probe({"algo.seed": 1}), "InvalidConfig", "no effect on the probe"),
        (lambda: mpstrain.train("pendulum", overrides=["a=1"]), "InvalidConfig", "the argument `overrides`"),
        (lambda: mpstrain.train("pendulum", {"algo.seed": 1}), "InvalidConfig", "the argument `algorithm`"),
        (lambda: mpstrain.probe("cuda:0"), "InvalidConfig", "the argument `overrides`"),
        (lambda: mpstrain.load_policy(None), "InvalidConfig", "the argument `run`"),
        (lambda: mpstrain.load_policy("nowhere"), "InvalidConfig", "not a run directory"),
    ],
)
def test_a_refusal_is_an_error_with_its_reason(call, reason, said):
    with pytest.raises(mpstrain.Error, match=said) as raised:
        call()
    assert raised.value.reason == reason


def test_the_probe_returns_its_evidence_and_why_it_refused():
    evidence = mpstrain.probe()
    assert (evidence["configured"], evidence["validated"]) == ("mps", False)
    assert evidence["reason"] in programs.mpstrain("probe", code=3).stderr


def test_an_interrupted_call_waits_for_a_checkpoint_and_raises(tmp_path):
    keys = TINY | {"algo.max_iterations": 10**7, "algo.save_interval": 50, "training.log_dir": "run"}
    script = f"import mpstrain\ntry: mpstrain.train('pendulum', overrides={keys})\nexcept KeyboardInterrupt: exit(42)"
    with started("-c", script, program=[sys.executable], stderr=subprocess.DEVNULL) as caller:
        wait_until(lambda: list(tmp_path.glob("run/checkpoints/iteration-*")), "a checkpoint")
        caller.send_signal(signal.SIGINT)
        assert caller.wait(60) == 42
    found = summary(tmp_path / "run")
    assert found["status"] == "interrupted"
    assert (tmp_path / f"run/checkpoints/iteration-{found['completed_iterations']:09d}").exists()
