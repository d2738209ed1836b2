"""A snapshot is a policy in one small file, which holds all that is needed to rebuild it and no pickled code."""

import contextlib
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
from pydantic import ValidationError
from torch import Tensor

from mpstrain.algorithms.agent import Policy, make_policy
from mpstrain.api.errors import InputError, Reason
from mpstrain.api.report import Record
from mpstrain.config.config import Config
from mpstrain.config.keys import invalid
from mpstrain.env import EnvSpec
from mpstrain.host.files import write_atomically
from mpstrain.run import exports, layout
from mpstrain.run.records import StoredConfig

log = logging.getLogger(__name__)


class Header(Record):
    schema_version: Literal[1] = 1
    run: StoredConfig
    spec: EnvSpec
    iteration: int
    mean_return: float | None
    # This is the score of the recent training episodes.
    score: float | None = None
    policy_sha256: str


@dataclass(frozen=True)
class Snapshot:
    header: Header
    weights: Mapping[str, Tensor]
    # These are a few observations that the policy really met, to check an export with.
    observations: Tensor
    # It was loaded from this run directory.
    directory: Path | None = None

    def encode(self) -> bytes:
        tensors = {**self.weights, layout.POLICY_OBSERVATIONS: self.observations}
        return safetensors.torch.save(tensors, {"mpstrain": self.header.model_dump_json()})

    def policy(self) -> Policy:
        policy = make_policy(self.header.run, self.header.spec)
        policy.load_state_dict(self.weights)
        return policy


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].numpy(force=True).tobytes())
    return digest.hexdigest()


def load(path: Path) -> Snapshot:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = Header.model_validate_json((file.metadata() or {})["mpstrain"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        observations = weights.pop(layout.POLICY_OBSERVATIONS)
        if weights_sha256(weights) == header.policy_sha256:
            return Snapshot(header, weights, observations, layout.run_of(path))
    except (OSError, KeyError, safetensors.SafetensorError, ValidationError):
        pass
    raise InputError(Reason.CHECKPOINT_UNREADABLE, f"{path} is missing, damaged or from a newer mpstrain.")


def load_if_sound(path: Path) -> Snapshot | None:
    with contextlib.suppress(InputError):
        return load(path)
    return None


def candidates(directory: Path) -> list[Snapshot]:
    """Returns the earlier policies that may be better than the last."""
    found = (load_if_sound(directory / name) for name in (layout.EVALUATED_POLICY, layout.PEAK_POLICY))
    return [policy for policy in found if policy]


def keep_best_as_candidate(directory: Path) -> None:
    """Call it before a resumed run saves, since each checkpoint makes its own policy the best."""
    if not (directory / layout.CANDIDATES).exists() and (best := load_if_sound(directory / layout.BEST_POLICY)):
        save(directory, layout.EVALUATED_POLICY, best)


def save(directory: Path, name: str, snapshot: Snapshot) -> None:
    (directory / name).parent.mkdir(exist_ok=True)
    write_atomically(directory / name, snapshot.encode())


def save_as_evaluated_best(directory: Path, snapshot: Snapshot) -> None:
    exported = exports.description_of(directory / layout.BEST_ONNX)
    if exported and exported["policy_sha256"] != snapshot.header.policy_sha256:
        exports.set_aside(directory, (layout.BEST_ONNX,))
    for name in (layout.EVALUATED_POLICY, layout.BEST_POLICY):
        save(directory, name, snapshot)


def config_at(path: str | None) -> Config | None:
    """Returns the config behind `training.init_from`. What cannot be read is refused later, with its own message."""
    with contextlib.suppress(InputError):
        return find(Path(path).expanduser()).header.run if path else None
    return None


def find(path: Path, *, best: bool = False) -> Snapshot:
    """Loads a snapshot from a run directory, from one of its checkpoints, or from the file itself."""
    if path.is_file() and path.suffix in (".onnx", ".json"):
        raise invalid(f"{path} is an export, which does not hold its task. Give the run directory that it came from.")
    file = path if path.is_file() else path / layout.POLICY
    if file.exists():
        if best and file.name != layout.BEST_POLICY:
            raise invalid(f"--best chooses among a run's policies, and {path} holds one. Give the run directory.")
        return load(file)
    layout.require_run(path)
    if best:
        return load(path / layout.BEST_POLICY)
    for checkpoint in layout.checkpoints(path):
        try:
            return load(checkpoint / layout.POLICY)
        except InputError as error:
            log.warning("%s Trying the checkpoint before.", error.message)
    raise InputError(Reason.CHECKPOINT_UNREADABLE, f"{path} has no readable checkpoint yet. Train for longer.")
