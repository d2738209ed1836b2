"""Finds what `sim2sim` is to try: a policy, the controller that runs it, and the scene of its robot."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import mujoco
import numpy as np
import onnx
import yaml
from google.protobuf.message import DecodeError
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf

from mpstrain.config.keys import invalid
from mpstrain.results import export
from mpstrain.results.deploy import controller
from mpstrain.results.deploy.folders import CLIENTS
from mpstrain.results.deploy.scene import load_scene
from mpstrain.results.deploy.simulation import Client
from mpstrain.results.deploy.tracking import Clip, Tracker, clips_of, is_tracking
from mpstrain.robots.model_files import compile_spec
from mpstrain.run import layout


class Subject(NamedTuple):
    facts: Mapping[str, Any]
    model: mujoco.MjModel
    # This makes a controller that has not run yet, and that follows the clip if it is given one.
    new_client: Callable[[Clip | None], Client]
    clips: Sequence[Clip] = ()


@contextlib.contextmanager
def opened(path: Path, model_file: Path | None = None) -> Iterator[Subject]:
    """`path` is a run, an export with its description beside it, or a folder for a robot's own controller."""
    clients = [client for client in CLIENTS.values() if (path / client.PARAMETERS).is_file()]
    if clients and not layout.is_run(path):
        yield of_folder(path, clients[0], model_file)
    elif path.suffix == ".onnx":
        yield of_export(path, model_file, layout.run_of(path))
    else:
        with export.of_newest_policy(path) as policy:
            yield of_export(policy, model_file, layout.run_of(path / layout.ONNX))


def of_export(policy: Path, model_file: Path | None = None, run: Path | None = None) -> Subject:
    facts = _description(policy)
    model = compile_spec(load_scene(facts, model_file, run))
    clips = clips_of(run, facts)
    subject = Subject(facts, model, partial(_own_client, policy, model), clips)
    try:
        _try_one_step(subject)
    except KeyError as error:
        raise invalid(
            f"the policy observes {error}, which this controller does not sense. "
            f"Copy {controller.__file__}, and add that term to `sensed`."
        ) from None
    except (InvalidArgument, InvalidProtobuf):
        raise invalid(f"{policy} is damaged, or does not fit its .json. Run `mpstrain export` again.") from None
    return subject


def of_folder(folder: Path, client: ModuleType, model_file: Path | None = None) -> Subject:
    try:
        metadata = {entry.key: entry.value for entry in onnx.load(folder / client.MODEL).metadata_props}
        facts = json.loads(metadata[export.METADATA_KEY])
    except (OSError, DecodeError, KeyError):
        raise invalid(
            f"{folder / client.MODEL} is missing or damaged, or mpstrain did not write it. "
            "Give a folder from `mpstrain export --for`."
        ) from None
    model = compile_spec(load_scene(facts, model_file, folder))
    try:
        clips = client.clips_in(folder, facts) if is_tracking(facts) else []
        subject = Subject(facts, model, partial(client.Client, folder, facts, model), clips)
        _try_one_step(subject)
    except (LookupError, TypeError, ValueError, ArithmeticError, yaml.YAMLError, InvalidArgument) as error:
        raise invalid(
            f"{folder / client.PARAMETERS} or a clip does not fit the policy: {error!r:.200}. "
            "Undo any change to them, or export again."
        ) from None
    return subject


def _own_client(policy: Path, model: mujoco.MjModel, clip: Clip | None) -> Client:
    return Tracker(policy, model, clip) if clip else controller.Controller(policy)


def _try_one_step(subject: Subject) -> None:
    client = subject.new_client(subject.clips[0] if subject.clips else None)
    client.step(np.zeros(3), np.zeros(3), np.array([1.0, 0, 0, 0]), client.start_pose, 0 * client.start_pose)


def _description(policy: Path) -> dict[str, Any]:
    fix = "Run `mpstrain export` on its run directory."
    try:
        facts: dict[str, Any] = json.loads(policy.with_suffix(".json").read_bytes())
        policy.stat()
    except OSError as error:
        raise invalid(f"cannot read {error.filename}: {error.strerror}. {fix}") from None
    except ValueError:
        raise invalid(f"{policy.with_suffix('.json')} is damaged. {fix}") from None
    if "gait_hz" not in facts and not is_tracking(facts):
        raise invalid(f"sim2sim is for a robot that walks or follows clips, and {policy} is of another. Use `play`.")
    if "model" not in facts:
        raise invalid(f"{policy.with_suffix('.json')} is from an older mpstrain, and lacks facts of the robot. {fix}")
    return facts
