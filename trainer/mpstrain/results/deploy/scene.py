"""Builds the scene of `sim2sim` from a robot's own model file and the facts in `policy.json`."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mujoco

from mpstrain.config.keys import invalid
from mpstrain.config.task_options import MODEL_COPY
from mpstrain.results.deploy.simulation import PHYSICS_HZ
from mpstrain.robots import ground, joints
from mpstrain.robots.model import exclude
from mpstrain.robots.model_files import drop_meshes_for_show, model_source, pack_model, unpack_model
from mpstrain.run import layout


def load_scene(facts: Mapping[str, Any], model_file: Path | None = None, run: Path | None = None) -> mujoco.MjSpec:
    """Puts the robot on a floor with no actuators. `model_file` stands in for the trained one, which `run` may hold."""
    packed = pack_model(model_file) if model_file else _trained_model(facts, run)
    spec, is_trained = (
        unpack_model(packed),
        not model_file or hashlib.sha256(packed).hexdigest() == facts.get("model_sha256"),
    )
    spec.option.timestep = 1 / PHYSICS_HZ
    for element in (*spec.actuators, *spec.sensors, *spec.keys):
        spec.delete(element)
    drop_meshes_for_show(spec)
    joints.name_all(spec)
    movable = {joint.name: joint for joint in spec.joints if joint.type != mujoco.mjtJoint.mjJNT_FREE}
    kept = [*facts["joint_names"], *facts.get("passive_joints", ())]
    if len(spec.joints) != len(movable) + 1 or not movable.keys() >= set(kept):
        raise invalid(f"the model needs one free joint, and the joints {', '.join(kept)}. Give another with --model.")
    for at, joint in enumerate(map(movable.__getitem__, facts["joint_names"])):
        # Another model is given for the sake of its own physics. Many have no rotors, though, and shake without them.
        if is_trained or not joint.armature:
            joint.armature = facts["armature"][at]
        if is_trained and "joint_damping" in facts:
            joint.damping[0], joint.frictionloss = facts["joint_damping"][at], facts["joint_friction"][at]
    joints.weld(spec, {name: facts.get("welded_joints", {}).get(name, 0.0) for name in movable if name not in kept})
    exclude(spec, facts.get("excluded_pairs", ()) if is_trained else ())
    ground.yield_to_priorities(spec)
    # Whatever training assumed, a real robot's parts have friction on each other.
    ground.lay_floor(spec, visible=False, self_friction=True)
    ground.meet_every_geom(spec)
    return spec


def _trained_model(facts: Mapping[str, Any], run: Path | None) -> bytes:
    source, copy = model_source(facts["model"]), run and run / layout.INPUTS / MODEL_COPY
    if "model_sha256" not in facts:
        return pack_model(source)
    for packed in map(pack_model, [copy, source] if copy and copy.is_file() else [source]):
        if hashlib.sha256(packed).hexdigest() == facts["model_sha256"]:
            return packed
    raise invalid(
        f"the model {source if isinstance(source, str) else source.in_mjlab} has changed since this policy was "
        f"trained. Give --model the run's {layout.INPUTS}/{MODEL_COPY}, or that file to try the policy on it."
    )
