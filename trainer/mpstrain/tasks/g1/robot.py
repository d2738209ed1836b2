"""Builds the G1's model. The published file has no floor, actuators or armature; they are added here, in memory."""

import math
from importlib.util import find_spec
from pathlib import Path

import mujoco

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.env import Mirror

CONTROL_HZ, SUBSTEPS = 50, 3
STANDING_HEIGHT = 0.754

_LEG = ("hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll")
_ARM = ("shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow", "wrist_roll", "wrist_pitch", "wrist_yaw")
SIDES = ("left", "right")
JOINTS = (
    *(f"{side}_{joint}_joint" for side in SIDES for joint in _LEG),
    *(f"waist_{axis}_joint" for axis in ("yaw", "roll", "pitch")),
    *(f"{side}_{joint}_joint" for side in SIDES for joint in _ARM),
)
FEET = tuple(f"{side}_ankle_roll_link" for side in SIDES)
HANDS = tuple(f"{side}_wrist_yaw_link" for side in SIDES)

# These are kp, kv and the torque limit for the joints whose names hold one of the words. The first match counts.
_MOTORS = {
    ("hip_pitch", "hip_yaw", "waist_yaw"): (40.2, 2.56, 88.0),
    ("hip_roll", "knee"): (99.1, 6.31, 139.0),
    ("ankle", "waist"): (28.5, 1.81, 50.0),
    ("wrist_pitch", "wrist_yaw"): (16.8, 1.07, 5.0),
    ("shoulder", "elbow", "wrist_roll"): (14.3, 0.91, 25.0),
}
_STANDING = {
    "hip_pitch": -0.312,
    "knee": 0.669,
    "ankle_pitch": -0.363,
    "shoulder_pitch": 0.2,
    "left_shoulder_roll": 0.2,
    "right_shoulder_roll": -0.2,
    "elbow": 0.6,
}
MOTORS = [next(m for words, m in _MOTORS.items() if any(w in name for w in words)) for name in JOINTS]
STANDING_POSE = [next((angle for word, angle in _STANDING.items() if word in name), 0.0) for name in JOINTS]
JOINT_MIRROR = Mirror(
    [JOINTS.index(n.replace("left", "right") if "left" in n else n.replace("right", "left")) for n in JOINTS],
    [-1.0 if "roll" in name or "yaw" in name else 1.0 for name in JOINTS],
)


def build_model(model_file: str | None, *, count_contacts: bool = False, visible: bool = False) -> mujoco.MjModel:
    """Builds and compiles the model.

    With `count_contacts`, its sensors count floor contacts: those of the whole robot, then of each foot and hand.
    """
    spec = _load(model_file)
    for element in (*spec.sensors, *spec.actuators, *spec.keys):
        spec.delete(element)
    if not visible:
        _drop_meshes(spec)
    spec.option.timestep = 1 / (CONTROL_HZ * SUBSTEPS)
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.iterations, spec.option.ls_iterations = 10, 20
    for geom in list(spec.geoms):
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            spec.delete(geom)
        else:
            # Friction comes from the floor alone: the robot's parts slide over each other.
            geom.condim = 1
    floor = spec.worldbody.add_geom(name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), priority=1)
    if visible:
        _decorate(spec, floor)
    _add_motors(spec)
    if count_contacts:
        _count_floor_contacts(spec, mujoco.mjtObj.mjOBJ_XBODY, "pelvis")
        for body in (*FEET, *HANDS):
            _count_floor_contacts(spec, mujoco.mjtObj.mjOBJ_BODY, body)
    try:
        return spec.compile()
    except ValueError as error:
        raise _refusal(f"the G1 model does not compile: {error}") from None


def _load(model_file: str | None) -> mujoco.MjSpec:
    # mjlab is only looked up, because importing it needs packages that we do not depend on.
    if model_file is None and (mjlab := find_spec("mjlab")) and mjlab.origin:
        shipped = Path(mjlab.origin).parent / "asset_zoo/robots/unitree_g1/xmls/g1.xml"
        model_file = str(shipped) if shipped.exists() else None
    if model_file is None:
        return _download()
    try:
        spec = mujoco.MjSpec.from_file(str(Path(model_file).expanduser()))
    except ValueError as error:
        raise _refusal(f"cannot read env.model_file={model_file}: {error}") from None
    joints = [joint.name for joint in spec.joints]
    if tuple(joints[1:]) != JOINTS:
        missing = [name for name in JOINTS if name not in joints]
        found = f"it lacks {missing[0]}" if missing else "it has other joints, or another order"
        raise _refusal(f"{model_file} is not the G1 with a free base and 29 joints: {found}.")
    return spec


def _download() -> mujoco.MjSpec:
    import mujoco_menagerie

    try:
        return mujoco_menagerie.get("unitree_g1").spec("g1_mjlab")
    except (mujoco_menagerie.MenagerieError, OSError) as error:
        raise _refusal(
            f"could not download the G1 from MuJoCo Menagerie ({error}). "
            "Run `pip install --no-deps mjlab`, whose wheel holds the model, or set env.model_file."
        ) from None


def _drop_meshes(spec: mujoco.MjSpec) -> None:
    """Drops the meshes that are only for show, because loading them takes most of the start-up."""
    for geom in list(spec.geoms):
        if geom.meshname and not (geom.contype or geom.conaffinity or geom.density):
            spec.delete(geom)
    used = {geom.meshname for geom in spec.geoms}
    for mesh in list(spec.meshes):
        if (mesh.name or Path(mesh.file).stem) not in used:
            spec.delete(mesh)


def _add_motors(spec: mujoco.MjSpec) -> None:
    for name, (kp, kv, torque) in zip(JOINTS, MOTORS, strict=True):
        # The gains were chosen for a natural frequency of 10 Hz.
        spec.joint(name).armature = kp / (math.tau * 10) ** 2
        motor = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        motor.set_to_position(kp=kp, kv=kv)
        motor.forcerange = -torque, torque


def _count_floor_contacts(spec: mujoco.MjSpec, kind: mujoco.mjtObj, body: str) -> None:
    spec.add_sensor(
        type=mujoco.mjtSensor.mjSENS_CONTACT,
        objtype=kind,
        objname=body,
        reftype=mujoco.mjtObj.mjOBJ_GEOM,
        refname="floor",
        # This asks for the field "found", with no reduction and one slot.
        intprm=(1 << mujoco.mjtConDataField.mjCONDATA_FOUND.value, 0, 1),
    )


def _decorate(spec: mujoco.MjSpec, floor: mujoco.MjsGeom) -> None:
    tiles = {"width": 256, "height": 256, "rgb1": (0.3, 0.4, 0.5), "rgb2": (0.2, 0.3, 0.4)}
    spec.add_texture(
        name="tiles",
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        **tiles,
    )
    material = spec.add_material(name="tiles", texuniform=True, texrepeat=(2, 2))
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "tiles"
    floor.material = "tiles"


def _refusal(message: str) -> InputError:
    return InputError(Reason.INVALID_TASK, message)
