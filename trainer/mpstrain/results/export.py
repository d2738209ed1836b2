"""Exports a policy as ONNX, with what a robot's controller needs to use it. Nothing unchecked is written."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.files import write_atomically
from mpstrain.results.evaluate import controller
from mpstrain.results.snapshot import Snapshot

_EXAMPLES = 4
# The tolerance is a fraction of each action's range.
_TOLERANCE = 1e-4


def export(snapshot: Snapshot, path: Path) -> None:
    """Writes `path`, and its description beside it as `.json`. The model carries that description too."""
    header, observations = snapshot.header, snapshot.observations
    live = controller(snapshot.policy(), header.spec).eval()
    actions = live(observations)
    description = {
        "schema_version": 1,
        "task": header.run.task,
        "algorithm": header.run.algorithm,
        "iteration": header.iteration,
        "policy_sha256": header.policy_sha256,
        "observation_size": header.spec.obs_dim,
        "action_low": header.spec.action_low,
        "action_high": header.spec.action_high,
        **header.spec.deployment,
        "examples": [
            {"observation": obs.tolist(), "action": action.tolist()}
            for obs, action in zip(observations[:_EXAMPLES], actions, strict=False)
        ],
    }
    model = _convert(live, observations)
    model.metadata_props.add(key="mpstrain", value=json.dumps(description))
    data = model.SerializeToString()
    check(data, observations, actions, np.subtract(header.spec.action_high, header.spec.action_low))
    try:
        write_atomically(path, data)
        write_atomically(path.with_suffix(".json"), json.dumps(description, indent=1).encode())
    except OSError as error:
        raise MpstrainError(Reason.EXPORT_FAILED, f"cannot write {path}: {error.strerror}.") from None


def check(model: bytes, observations: Tensor, actions: Tensor, ranges: Any) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for rows in (1, len(observations)):
        found = session.run(None, {"observation": observations[:rows].numpy()})[0]
        error = np.abs((found - actions[:rows].numpy()) / ranges).max()
        if not error <= _TOLERANCE:
            raise MpstrainError(
                Reason.EXPORT_FAILED,
                f"the ONNX model differs from the policy by {error:.2g} of an action's range, so it was not "
                "written. Upgrade onnxruntime and onnxscript, then run `mpstrain export`.",
            )


def _convert(live: nn.Module, observations: Tensor) -> Any:
    # The exporter remarks on packages that have nothing to do with this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            live,
            (observations,),
            input_names=["observation"],
            output_names=["action"],
            dynamic_shapes=({0: "batch"},),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    return program.model_proto
