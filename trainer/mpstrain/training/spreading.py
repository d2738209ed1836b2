"""Chooses the GPUs over which a sweep's members are spread, for `--gpus`."""

import os
import re

from mpstrain.api.errors import MpstrainError, ProbeRefused
from mpstrain.api.report import MAX_MEMBERS
from mpstrain.config.keys import invalid
from mpstrain.config.schema import Training
from mpstrain.cuda import nvml, visibility
from mpstrain.mps import discovery


def choose_gpus(text: str, training: Training) -> list[str]:
    """Returns their UUIDs. With MPS, raises ProbeRefused unless each has its daemon, before any member starts."""
    if not re.fullmatch(r"all|[0-9]{1,3}(,[0-9]{1,3})*", text):
        raise invalid(f"--gpus cannot be {text!r:.80}. Give all, or numbers as in 0,2.")
    if training.devices or training.device not in ("auto", "cuda"):
        raise invalid("--gpus gives each member its GPU, so training.device and training.devices cannot. Remove one.")
    gpus = nvml.list_gpus()
    if text == "all":
        # A list with no GPU in it is refused below, with the reason.
        chosen = visibility.visible(gpus, os.environ) or [visibility.resolve(gpus, 0, os.environ)]
    else:
        chosen = [visibility.resolve(gpus, int(number), os.environ) for number in text.split(",")]
    uuids = list(dict.fromkeys(gpu.uuid for gpu in chosen if not gpu.fault))
    for uuid in uuids if training.cuda_process_sharing else ():
        try:
            discovery.discover(uuid)
        except MpstrainError as error:
            raise ProbeRefused(error.reason, error.message) from None
    return uuids


def at_once(parallel: int | None, gpus: int) -> int:
    most = MAX_MEMBERS * max(1, gpus)
    if parallel and parallel > most:
        raise invalid(
            f"--parallel is {parallel}, and a device takes {MAX_MEMBERS} members at once. Give {most} at most."
        )
    return parallel or most
