"""A snapshot is a policy in one small file, which holds all that is needed to rebuild it and no pickled code."""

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

from mpstrain.algorithms.agent import Policy
from mpstrain.algorithms.building import make_policy
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.evidence import Record
from mpstrain.contract.report.reasons import Reason
from mpstrain.env import EnvSpec
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig

log = logging.getLogger(__name__)

_OBSERVATIONS = "observations"


class Header(Record):
    schema_version: Literal[1] = 1
    run: RunConfig
    spec: EnvSpec
    iteration: int
    mean_return: float | None
    policy_sha256: str


@dataclass(frozen=True)
class Snapshot:
    header: Header
    weights: Mapping[str, Tensor]
    # These are a few observations that the policy really met, to check an export with.
    observations: Tensor

    def encode(self) -> bytes:
        tensors = {**self.weights, _OBSERVATIONS: self.observations}
        return safetensors.torch.save(tensors, {"mpstrain": self.header.model_dump_json()})

    def policy(self) -> Policy:
        policy = make_policy(self.header.run.config(), self.header.spec)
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
        observations = weights.pop(_OBSERVATIONS)
        if weights_sha256(weights) == header.policy_sha256:
            return Snapshot(header, weights, observations)
    except (OSError, KeyError, safetensors.SafetensorError, ValidationError):
        pass
    raise InputError(Reason.CHECKPOINT_UNREADABLE, f"{path} is missing, damaged or from a newer mpstrain.")


def find(path: Path, *, best: bool = False) -> Snapshot:
    """Loads a snapshot from a run directory, from one of its checkpoints, or from the file itself."""
    if path.is_file() and path.suffix in (".onnx", ".json"):
        raise invalid(f"{path} is an export, which does not hold its task. Give the run directory that it came from.")
    file = path if path.is_file() else path / run_files.POLICY
    if file.exists():
        if best and file.name != run_files.BEST_POLICY:
            raise invalid(f"--best chooses among a run's policies, and {path} holds one. Give the run directory.")
        return load(file)
    run_files.require_run(path)
    if best:
        return load(path / run_files.BEST_POLICY)
    for checkpoint in run_files.checkpoints(path):
        try:
            return load(checkpoint / run_files.POLICY)
        except InputError as error:
            log.warning("%s Trying the checkpoint before.", error.message)
    raise InputError(Reason.CHECKPOINT_UNREADABLE, f"{path} has no readable checkpoint yet. Train for longer.")
