"""Works out the settings that a run would use, and where each comes from. It writes nothing and proves nothing."""

from collections.abc import Mapping
from typing import NamedTuple

from mpstrain.contract.config.settings import TrainRequest
from mpstrain.devices import routing
from mpstrain.results.run_files import CONFIG, RunConfig
from mpstrain.runtime import earlier_work, settling, torch_devices
from mpstrain.runtime.run_directory import named_directory
from mpstrain.tasks import loader


class Setting(NamedTuple):
    key: str
    value: object
    source: str


def settings(request: TrainRequest, resumed: RunConfig | None, sources: Mapping[str, str]) -> list[Setting]:
    """`sources` says where each part of the request was given. Raises InputError where the run itself would."""
    config = settling.check_request(request)
    if directory := named_directory(config):
        earlier_work.refuse_to_start_over(directory)
    stored = resumed or earlier_work.stored_config(directory)
    learner_device = routing.choose_learner_device(config, torch_devices.available)
    facts = loader.prepare(config.task, settling.origin_of(stored))
    request = settling.with_algorithm(request, stored, facts)
    route, gpu = routing.route(config.routed_like(facts), learner_device), "cuda" in learner_device
    settled = settling.settle(request, stored, route.simulator, gpu=gpu, facts=facts)
    earlier = CONFIG if stored else "the run in training.init_from"
    layers = (
        {"simulator": f"the task's default on {route.learner_device}"}
        | {"algorithm": earlier if stored or config.training.init_from else "the task's default"}
        | dict.fromkeys(facts.defaults, "the task's default")
        | dict.fromkeys(settling.recipe_of(request, facts, route.simulator, gpu=gpu), "the recipe")
        | dict.fromkeys(settling.inherited(request, stored, facts), earlier)
        | dict(sources)
    )
    values = {"task": settled.task, "algorithm": settled.algorithm, "simulator": settled.simulator} | settled.values
    return [Setting(key, value, layers.get(key, "the default")) for key, value in values.items()]
