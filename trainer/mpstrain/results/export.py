"""Exports a policy as ONNX, with what a robot's controller needs to use it. Nothing unchecked is written."""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from mpstrain.api.errors import InputError, MpstrainError, Reason
from mpstrain.config.registry import find_task
from mpstrain.env import Context
from mpstrain.host.files import write_atomically
from mpstrain.results.evaluate import LoadedPolicy
from mpstrain.run import exports, layout, migrations
from mpstrain.run.snapshot import Header, Snapshot, find
from mpstrain.tasks import loader

log = logging.getLogger(__name__)

_EXAMPLES = 4
METADATA_KEY = "mpstrain"
# The tolerance is a fraction of each action's range.
_TOLERANCE = 1e-4


def export(snapshot: Snapshot, path: Path) -> None:
    """Writes `path`, and its description beside it as `.json`. The model carries that description too."""
    _refuse_to_replace_others(path)
    header, observations = snapshot.header, snapshot.observations
    live = LoadedPolicy(snapshot.policy(), header.spec).eval()
    actions, description = live(observations), describe(header)
    description["examples"] = [
        {"observation": obs.tolist(), "action": action.tolist()}
        for obs, action in zip(observations[:_EXAMPLES], actions, strict=False)
    ]
    data = convert(live, observations, ("observation", "action"), {METADATA_KEY: description})
    ranges = np.subtract(header.spec.action_high, header.spec.action_low)
    check(data, [(observations[:rows], actions[:rows]) for rows in (1, len(observations))], ranges)
    write({path: data, path.with_suffix(".json"): json.dumps(description, indent=1).encode()})


def describe(header: Header) -> dict[str, Any]:
    own = {
        "schema_version": 1,
        "task": header.run.task,
        "algorithm": header.run.algorithm,
        "iteration": header.iteration,
        "policy_sha256": header.policy_sha256,
        "observation_size": header.spec.obs_dim,
        "action_low": header.spec.action_low,
        "action_high": header.spec.action_high,
    }
    # A task's own facts cannot replace those that the model was checked against.
    return own | {key: fact for key, fact in _deployment(header).items() if key not in own}


def write(files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
        except OSError as error:
            raise MpstrainError(Reason.EXPORT_FAILED, f"cannot write {path}: {error.strerror}.") from None


@contextlib.contextmanager
def of_newest_policy(run: Path) -> Iterator[Path]:
    """Yields the run's own export if that is of its newest policy, and else a temporary one."""
    model = run / layout.ONNX
    newest = find(run) if layout.checkpoints(run) or (run / layout.POLICY).exists() else None
    described = exports.description_of(model) if model.exists() else None
    if newest is None or (described and described["policy_sha256"] == newest.header.policy_sha256):
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        export(newest, Path(folder, layout.ONNX))
        yield Path(folder, layout.ONNX)


def check(model: bytes, cases: Iterable[tuple[Tensor, Tensor]], ranges: Any) -> None:
    """Each case is an input, and the output that torch gives for it."""
    # An action whose bounds are equal has no range to measure by.
    ranges = np.where(ranges, ranges, 1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for given, expected in cases:
        found = session.run(None, {session.get_inputs()[0].name: given.numpy()})[0]
        error = np.abs((found - expected.numpy()) / ranges).max()
        if not error <= _TOLERANCE:
            raise MpstrainError(
                Reason.EXPORT_FAILED,
                f"the ONNX model differs from the policy by {error:.2g} of an action's range, so it was not "
                "written. Upgrade onnxruntime and onnxscript, then run `mpstrain export`.",
            )


def _deployment(header: Header) -> Mapping[str, Any]:
    """Where a built-in robot's policy lacks facts, its task is built again and asked for them."""
    run, stored = header.run, header.spec.deployment
    if find_task(run.task).pattern or not migrations.lacks_robot_facts(stored):
        return stored
    context = Context(num_envs=1, seed=0, device=torch.device("cpu"), simulator="mujoco")
    try:
        with contextlib.closing(loader.build_environment(run.task, run.env, context)) as environment:
            # The model that is here now need not be the one that was trained.
            return {name: fact for name, fact in environment.spec.deployment.items() if name != "model_sha256"} | {
                **stored
            }
    except InputError as error:
        log.warning("the description will lack some facts of the robot, because %s", error.message)
        return stored


def convert(live: nn.Module, example: Tensor, names: tuple[str, str], metadata: Mapping[str, object]) -> bytes:
    """`names` are those of the input and the output. An `example` of one row fixes the batch at that size."""
    # The exporter remarks on packages that have nothing to do with this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            live,
            (example,),
            input_names=names[:1],
            output_names=names[1:],
            dynamic_shapes=({0: "batch"},) if len(example) > 1 else None,
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # A robot's computer may have an old runtime, which refuses a newer IR version whatever the model holds.
    model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import))
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        # That version has no such field, and the exporter fills it with this machine's paths.
        part.ClearField("metadata_props")
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(model.SerializeToString())


def _refuse_to_replace_others(model: Path) -> None:
    is_described = exports.description_of(model) is not None
    for path, is_ours in ((model, _is_our_model), (model.with_suffix(".json"), lambda _: is_described)):
        if path.is_file() and (data := path.read_bytes()) and not is_ours(data):
            raise InputError(
                Reason.EXPORT_FAILED,
                f"the export would replace {path}, which mpstrain did not write. Move it, or choose another --output.",
            )


def _is_our_model(data: bytes) -> bool:
    try:
        return any(entry.key == METADATA_KEY for entry in onnx.load_from_string(data).metadata_props)
    except DecodeError:
        return False
