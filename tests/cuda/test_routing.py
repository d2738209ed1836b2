import os
import sys

import pytest

from mpstrain.api.errors import InputError
from mpstrain.config import keys
from mpstrain.config.request import Request
from mpstrain.cuda import libcuda, routing
from mpstrain.cuda.toolchain import TorchBuild
from mpstrain.host.process import Worker


@pytest.fixture(autouse=True)
def environ(monkeypatch):
    own = {
        name: value
        for name, value in os.environ.items()
        if name not in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    }
    monkeypatch.setattr(os, "environ", own)
    return own


def request(simulator, *words):
    return Request("own:factory", "sac", simulator, keys.parse_assignments(words))


@pytest.mark.parametrize(
    ("simulator", "device", "options"),
    [
        ("torch", "cuda:2", {}),
        ("mjwarp", "cuda:2", {}),
        ("newton", "cuda:2", {"newton_device": "cuda:2"}),
        ("isaacgym", "cuda:2", {"isaacgym_device_id": 2}),
        ("isaacsim", "cuda:2", {"isaacsim_device_id": 2}),
        ("genesis", "cuda:0", {"genesis_device_id": 0}),
        ("mujoco", "cuda:2", {}),
        ("motrix", "cuda:2", {}),
        ("drake", "cuda:2", {}),
    ],
)
def test_each_simulator_is_told_its_device_in_its_own_way(simulator, device, options):
    route = routing.route(request(simulator), "cuda:2")
    assert (route.learner_device, route.collector_device, route.options) == ("cuda:2", device, options)


@pytest.mark.parametrize(("before", "after"), [(None, "1"), ("3,GPU-abc", "GPU-abc")])
def test_genesis_is_left_one_visible_gpu_in_the_collector_alone(environ, before, after):
    environ |= {"CUDA_VISIBLE_DEVICES": before} if before else {}
    worker = Worker()
    worker.submit(routing.bind, routing.route(request("genesis"), "cuda:1")).result(60)
    assert worker.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result(60) == after
    assert environ.get("CUDA_VISIBLE_DEVICES") == before
    assert worker.close()


def test_genesis_is_refused_once_cuda_has_started(monkeypatch):
    monkeypatch.setattr(libcuda, "has_started", lambda: True)
    with pytest.raises(InputError, match="CUDA started before"):
        routing.bind(routing.route(request("genesis"), "cuda:1"))


@pytest.mark.parametrize(
    ("learner", "carrier", "expected"),
    [
        ("cpu", "auto", "cpu"),
        ("mps", "auto", "cpu"),
        ("cuda:1", "auto", "cuda:1"),
        ("cuda:1", "cuda", "cuda:1"),
        ("cpu", "cuda", "cuda:0"),
    ],
)
def test_a_host_simulators_tensors_follow_the_learner(learner, carrier, expected):
    assert (
        routing.route(request("mujoco", f"training.collector_tensor_device={carrier}"), learner).collector_device
        == expected
    )


def test_a_cpu_carrier_beside_a_cuda_learner_needs_rocm_or_consent(environ, monkeypatch):
    asked = request("mujoco", "training.collector_tensor_device=cpu")
    with pytest.raises(InputError, match=routing.ALLOW_CPU_CARRIER):
        routing.route(asked, "cuda:0")
    environ[routing.ALLOW_CPU_CARRIER] = "1"
    assert routing.route(asked, "cuda:0").collector_device == "cpu"
    del environ[routing.ALLOW_CPU_CARRIER]
    monkeypatch.setattr(routing, "torch_build", lambda: TorchBuild(rocm=True))
    assert routing.route(asked, "cuda:0").collector_device == "cpu"


@pytest.mark.parametrize(
    ("simulator", "options"), [("torch", {}), ("mjwarp", {}), ("newton", {"newton_device": "cpu"}), ("genesis", {})]
)
def test_a_simulator_beside_a_cpu_learner_is_told_of_no_gpu(simulator, options):
    route = routing.route(request(simulator), "cpu")
    assert (route.collector_device, route.options) == ("cpu", options)


@pytest.mark.parametrize(
    ("simulator", "learner"), [("isaacgym", "cpu"), ("isaacsim", "cpu"), ("newton", "mps"), ("genesis", "mps")]
)
def test_a_simulator_is_refused_beside_a_learner_that_it_cannot_follow(simulator, learner):
    with pytest.raises(InputError, match="needs the learner on an NVIDIA GPU"):
        routing.route(request(simulator), learner)


def test_a_missing_warp_is_refused_with_the_package_that_brings_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "warp", None)
    with pytest.raises(InputError, match="`pip install newton`"):
        routing.bind(routing.route(request("newton"), "cpu"))


@pytest.mark.parametrize(("variable", "said"), [("RANK", "one rank"), ("LOCAL_RANK", "no such entry")])
def test_a_rank_that_is_not_the_first_is_refused(environ, variable, said):
    environ[variable] = "1"
    with pytest.raises(InputError, match=said):
        routing.choose_learner_device(request(None, "training.devices=[3]").training, lambda: {"cuda"})


@pytest.mark.parametrize(("visible", "chosen"), [(None, "cuda:3"), ("0,1,2,3", "cuda:3"), ("3", "cuda:0")])
def test_torchrun_with_one_process_takes_the_gpu_that_is_named(environ, visible, chosen):
    environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"} | (
        {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    )
    asked = request(None, "training.devices=[3]")
    route = routing.route(asked, routing.choose_learner_device(asked.training, lambda: {"cuda"}))
    assert route.learner_device == route.collector_device == chosen


@pytest.mark.parametrize(
    ("words", "available", "chosen"),
    [
        ([], {"cuda"}, "cuda:0"),
        ([], {"mps"}, "mps"),
        ([], set(), "cpu"),
        (["training.devices=[2]"], {"cuda"}, "cuda:2"),
    ],
)
def test_the_learner_takes_the_best_device(words, available, chosen):
    assert routing.choose_learner_device(request(None, *words).training, lambda: available) == chosen


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("training.devices=[0,1]", "several GPUs"),
        ("training.device=cuda", "finds no GPU"),
        ("training.device=mps", "For CUDA MPS"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(word, said):
    with pytest.raises(InputError, match=said):
        routing.choose_learner_device(request(None, word).training, set)
