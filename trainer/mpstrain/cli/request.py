"""Makes a request for training from the command line, laid over a resource or over a run that is to be resumed."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.settings import TrainRequest
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig

if TYPE_CHECKING:
    from mpstrain.contract.resource.spec import Spec


class Flags(NamedTuple):
    task: str | None
    algorithm: str | None
    simulator: str | None
    overrides: dict[str, object]


class Asked(NamedTuple):
    request: TrainRequest
    # This says where each key of the request, and its task, algorithm and simulator, were given.
    sources: dict[str, str]
    resumed: RunConfig | None = None


def from_flags(flags: Flags) -> Asked:
    if not flags.task:
        raise invalid("nothing to train. Give --task, as in --task pendulum, or -f run.yaml, or --resume RUN.")
    return _lay_over(TrainRequest(flags.task), "the default", flags)


def from_resource(spec: "Spec", flags: Flags) -> Asked:
    implied: dict[str, object] = {}
    if spec.init_from and "training.init_from" not in flags.overrides:
        raise invalid("spec.initFrom names a claim, which is not here. Add training.init_from=PATH.")
    if spec.init_from and spec.init_from.weights_only:
        implied["training.init_weights_only"] = True
    if spec.process_sharing is None and str(flags.overrides.get("training.device")).lower() in ("cpu", "mps"):
        # MPS was only the default of the device that has just been overridden.
        implied["training.cuda_process_sharing"] = None
    request = spec.request()
    return _lay_over(replace(request, overrides={**request.overrides, **implied}), "the resource", flags)


def from_run(directory: Path, flags: Flags) -> Asked:
    if "training.log_dir" in flags.overrides:
        raise invalid("--resume names the run directory, so training.log_dir has no effect. Remove one.")
    run_files.require_run(directory)
    stored = run_files.read(RunConfig, directory / run_files.CONFIG)
    flags = flags._replace(overrides=flags.overrides | {"training.log_dir": str(directory)})
    return _lay_over(stored.request(), run_files.CONFIG, flags)._replace(resumed=stored)


def _lay_over(base: TrainRequest, source: str, flags: Flags) -> Asked:
    request = TrainRequest(
        flags.task or base.task,
        flags.algorithm or base.algorithm,
        flags.simulator or base.simulator,
        {**base.overrides, **flags.overrides},
    )
    return Asked(request, dict.fromkeys(_names(base), source) | dict.fromkeys(_names(flags), "the command line"))


def _names(given: TrainRequest | Flags) -> list[str]:
    return [*(name for name in ("task", "algorithm", "simulator") if getattr(given, name)), *given.overrides]
