"""Checks a run's trainer keys before it takes a GPU, as far as that can be done away from its trainer."""

from dataclasses import replace

from mpstrain.contract.config import keys
from mpstrain.contract.config.registry import find_simulator, find_task
from mpstrain.contract.config.settings import TrainConfig, TrainRequest, mps_obstacle, settings_model
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason

# Linux starts no program that has a longer argument.
MAX_ARGUMENT_BYTES = 131_071
# Kubernetes stores no object of over 1.5 MiB, and the Job and its pod need some of that for the rest.
MAX_TOTAL_BYTES = 1_000_000


def check_sizes(arguments: list[str], variables: list[str]) -> None:
    """Raises InputError unless a container can be started with these arguments and NAME=VALUE variables."""
    sizes = [(len(word.encode(errors="replace")), word.partition("=")[0]) for word in (*arguments, *variables)]
    advice = "Put large data in a file, and ship it with --code or mount it with spec.pod.mounts."
    (largest, name), total = max(sizes), sum(size for size, _ in sizes)
    if largest > MAX_ARGUMENT_BYTES:
        raise _invalid(f"{name:.80} takes {largest:,} bytes, over the limit of {MAX_ARGUMENT_BYTES:,}. {advice}")
    if total > MAX_TOTAL_BYTES:
        raise _invalid(f"the keys and variables take {total:,} bytes, over the limit of {MAX_TOTAL_BYTES:,}. {advice}")


def checked_config(request: TrainRequest, *, own_image: bool) -> TrainConfig | None:
    """Returns the request's configuration, or raises InputError.

    A run's own image may hold a newer trainer. A key that this release does not know is then left to that trainer,
    and so is everything if the task or the simulator is unknown here. The result is None in that case.
    """
    if own_image and not _names_are_known(request):
        return None
    config = (_with_known_keys(request) if own_image else request).config()
    if not own_image:
        config.task_options()
    training = config.training
    if training.cuda_process_sharing and (obstacle := mps_obstacle(training, config.simulator_for(cuda=True))):
        raise _invalid(f"{obstacle}, or set processSharing: none.")
    if training.devices not in (None, [0]):
        raise _invalid("a run's pod has one GPU, so training.devices can name no other. Remove it.")
    return config


def _names_are_known(request: TrainRequest) -> bool:
    try:
        find_task(request.task)
        if request.simulator:
            find_simulator(request.simulator)
    except InputError:
        return False
    return True


def _with_known_keys(request: TrainRequest) -> TrainRequest:
    known = keys.known_keys(settings_model(request.likely_algorithm()))
    kept = {key: value for key, value in request.overrides.items() if key in known or key.startswith("env.")}
    return replace(request, overrides=kept)


def _invalid(message: str) -> InputError:
    return InputError(Reason.INVALID_SPEC, message)
