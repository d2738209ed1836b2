"""Makes requests for training from the command line, laid over a resource or over a run that is to be resumed."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pydantic import ValidationError

from mpstrain.contract.config.keys import describe, invalid
from mpstrain.contract.config.members import MemberRequest, about_member, member_names, parse_sweeps
from mpstrain.contract.config.settings import TrainRequest
from mpstrain.contract.resource.checks import checked_config
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig

if TYPE_CHECKING:
    from mpstrain.contract.resource.spec import Spec

_KEY_OF_FIELD = {"seed": "algo.seed", "iterations": "algo.max_iterations", "algo": "algorithm", "sim": "simulator"}
_SHARED_KEYS = {"training.device", "training.devices", "training.cuda_process_sharing", "training.log_dir"}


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
    checked_config(request, own_image=False)
    return _lay_over(replace(request, overrides={**request.overrides, **implied}), "the resource", flags)


def from_run(directory: Path, flags: Flags) -> Asked:
    flags = _resuming(directory, flags)
    run_files.require_run(directory)
    stored = run_files.read(RunConfig, directory / run_files.CONFIG)
    return _lay_over(stored.request(), run_files.CONFIG, flags)._replace(resumed=stored)


def members_of_resource(spec: "Spec", flags: Flags) -> dict[str, Asked]:
    members = {}
    for name, trainer in spec.trainers().items():
        with about_member(name):
            members[name] = from_resource(trainer, flags)
    return members


def members_of_run(directory: Path, flags: Flags) -> dict[str, Asked]:
    from mpstrain.pack.directory import stored_requests

    requests = stored_requests(directory)
    if requests is None:
        return {"": from_run(directory, flags)}
    return {name: _lay_over(base, run_files.MEMBERS, _resuming(directory, flags)) for name, base in requests.items()}


def members_of_arguments(arguments: list[str], flags: Flags) -> dict[str, Asked]:
    try:
        given = [MemberRequest.model_validate_json(argument) for argument in arguments]
    except ValidationError as error:
        raise invalid(f"--member takes JSON with a name and a task. {' '.join(describe(error))}") from None
    if len({member.name for member in given}) < len(given):
        raise invalid("two members have the same name. Rename one.")
    return {member.name: _lay_over(member.request(), "--member", flags) for member in given}


def swept(sweeps: list[str], flags: Flags) -> dict[str, Flags]:
    """Returns the flags of each combination, by its member's name. A resource's names for the keys work too."""
    combinations, members = parse_sweeps(sweeps), {}
    for name, values in zip(member_names(combinations), combinations, strict=True):
        own = {_KEY_OF_FIELD.get(key, key): str(value) for key, value in values.items()}
        if both := own.keys() & set(_names(flags)):
            raise invalid(f"{both.pop()} is both set and swept. Keep one.")
        if shared := own.keys() & _SHARED_KEYS:
            raise invalid(f"members share their device and their folder, so {shared.pop()} cannot be swept.")
        task, algorithm = own.pop("task", flags.task), own.pop("algorithm", flags.algorithm)
        members[name] = Flags(task, algorithm, own.pop("simulator", flags.simulator), flags.overrides | own)
    return members


def _resuming(directory: Path, flags: Flags) -> Flags:
    if "training.log_dir" in flags.overrides:
        raise invalid("--resume names the run directory, so training.log_dir has no effect. Remove one.")
    return flags._replace(overrides=flags.overrides | {"training.log_dir": str(directory)})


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
