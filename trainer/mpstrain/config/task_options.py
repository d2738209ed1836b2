"""Defines the `env.*` keys of the built-in tasks. It imports no torch, so that a typo is refused at once."""

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, TypeAdapter, create_model

from mpstrain.config import keys
from mpstrain.config.keys import Settings


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("write it as [low, high]")
    return bounds


# A key with this mark names a file, or a list of them. A run records their absolute paths.
IS_FILE = "names a file"
File = Annotated[str | None, IS_FILE]
Factor = Annotated[float, Field(gt=0, le=10)]
Factors = Annotated[tuple[Factor, Factor], AfterValidator(_ordered)]
Range = Annotated[tuple[float, float], AfterValidator(_ordered)]
Seconds = Annotated[float, Field(ge=0.02, le=10**6)]
Share = Annotated[float, Field(ge=0, le=1)]

Group = TypeVar("Group", bound=Settings)

# A run fails when these are too low, so their values never decide what it learns.
ROOM_KEYS = ("env.max_contacts", "env.max_constraints")
# A run holds its robot's model and its clips under these names, and these keys name the originals.
MODEL_COPY, CLIPS_COPY = "robot.zip", "clips.safetensors"
COPY_OF_KEY = {"env.model_file": MODEL_COPY} | {
    f"env.motion_{key}": CLIPS_COPY for key in ("file", "fps", "quaternion")
}
# Each of these keys has an effect on these terrains alone.
RIDGES = ("slopes", "stairs", "mixed")
TERRAINS_OF_KEY = {
    "env.terrain_height": ("rough",),
    "env.stair_height": ("stairs", "mixed"),
    "env.slope": ("slopes", "mixed"),
    "env.stair_depth": RIDGES,
    "env.terrain_curriculum": RIDGES,
}
_TERM_SWITCHES = ("env.rewards.", "env.observations.", "env.terminations.", "env.events.")


class Randomize(Settings):
    enabled: bool = Field(True, description="false turns all of this group off, the delay included.")
    friction: Factors | None = Field(
        (0.4, 1.5), description="[low, high] of a factor on sliding friction, which is 1 on the floor."
    )
    mass: Factors | None = Field((0.9, 1.1), description="[low, high] of a factor on each body's mass.")
    center_of_mass: float = Field(0.02, ge=0, le=0.2, description="Most metres to shift the torso's, per axis.")
    gains: Factors | None = Field((0.9, 1.1), description="[low, high] of factors on each joint's kp and kv.")
    strength: Factors | None = Field(None, description="[low, high] of one factor on the torque of all the motors.")
    twist_friction: float = Field(0, ge=0, le=1000, description="Most Nm of friction about the base's z axis.")
    push_speed: float = Field(0.5, ge=0, le=10, description="Most m/s per axis of a push.")
    push_seconds: float = Field(5, ge=0.1, le=3600, description="The mean time between pushes.")
    start_pose: float = Field(0.05, ge=0, le=1, description="Most radians by which each joint is moved at a start.")
    action_delay: int = Field(1, ge=0, le=10, description="Most control steps that an episode's actions lag.")

    def in_effect(self) -> "Randomize":
        if self.enabled:
            return self
        return Randomize(
            friction=None, mass=None, center_of_mass=0, gains=None, push_speed=0, start_pose=0, action_delay=0
        )


class Commands(Settings):
    vx: Range = Field((-0.6, 1.0), description="[low, high] of the speed forward, in m/s.")
    vy: Range = Field((-0.4, 0.4), description="[low, high] of the speed to the left, in m/s.")
    yaw_rate: Range = Field((-0.8, 0.8), description="[low, high] of the turn to the left, in rad/s.")
    seconds: Annotated[tuple[Seconds, Seconds], AfterValidator(_ordered)] | None = Field(
        (2.0, 6.0), description="[low, high] of how long a command lasts. null: for the whole episode."
    )
    standing_share: Share = Field(0.15, description="The share of commands that are all zero, which means to stand.")
    limit_share: float = Field(
        0.5, ge=0, lt=1, description="The chance that each of a command's three parts is at an end of its range."
    )
    zero_share: Share = Field(0.15, description="The chance that each of a command's three parts is then made zero.")
    min_speed: float = Field(0, ge=0, description="A command's speed under this many m/s becomes zero.")
    dead_band: float = Field(
        0.1, ge=0, description="A command whose three parts together have a smaller norm than this means to stand."
    )


class Gait(Settings):
    hz: float = Field(2.0, gt=0, le=10, description="Cycles of the gait's clock in a second.")
    offsets: list[Share] | None = Field(
        None, description="The share of a cycle by which each foot leads. Unset: neighbours alternate."
    )
    pauses: bool = Field(True, description="Whether a command of zero hides the clock, and all feet belong down.")


class RobotOptions(Settings):
    """A task's terms add the groups `rewards`, `observations`, `terminations`, `events` and `terms`."""

    model_file: File = Field(None, description="An MJCF or a URDF file in the place of the robot's own.")
    check_robot: bool = Field(
        True, description="false takes the robot unchecked and as 0.1.0 read it, as that release's runs do."
    )
    self_friction: bool = Field(False, description="Whether the robot's parts have friction on each other, or slide.")
    max_contacts: int = Field(128, ge=1, le=10_000, description="On mjwarp: room for contacts, for each world.")
    max_constraints: int = Field(256, ge=1, le=10_000, description="On mjwarp: room for constraint rows in a world.")
    episode_seconds: Seconds = Field(20.0, description="An episode is cut off after this time.")
    history: int = Field(1, ge=1, le=100, description="How many of the latest observations the actor sees.")
    action_scale: Factor = Field(1.0, description="A joint's target is the standing pose plus this times its action.")
    action_limit: Factor | None = Field(None, description="The largest action of every joint. Unset: each motor's own.")
    held_joints: str | None = Field(
        None, min_length=1, description="A regular expression. The joints that it finds always have an action of 0."
    )
    stiff_joints: str | None = Field(
        None, min_length=1, description="A regular expression. The joints that it finds take `env.stiffness`."
    )
    stiffness: Factor = Field(1.0, description="A factor on the kp of `env.stiff_joints`. Their kv takes its root.")
    penalty_scale: Factors = Field(
        (1.0, 1.0),
        description="[low, high] of the factor on eased penalties. It grows as episodes last. Play takes the top.",
    )
    randomize: Randomize = Randomize()


class VelocityOptions(RobotOptions):
    terrain: Literal["flat", "rough", "slopes", "stairs", "mixed"] = Field("flat", description="The ground.")
    terrain_height: float = Field(0.05, gt=0, le=1, description="The height of rough terrain's bumps, in metres.")
    stair_height: float = Field(0.12, gt=0, le=1, description="The height of the highest steps, in metres.")
    stair_depth: float = Field(0.3, gt=0, le=3, description="The depth of a step. A ramp or a landing is four long.")
    slope: float = Field(0.35, gt=0, le=1, description="The rise of the steepest slopes, for each metre of their run.")
    terrain_curriculum: bool = Field(
        True, description="Whether each robot starts on the lowest ridges, and moves up as it masters them."
    )
    commands: Commands = Commands()
    gait: Gait = Gait()


class TrackingOptions(RobotOptions):
    motion_file: Annotated[str | list[str] | None, IS_FILE] = Field(
        None, description="A clip, a folder of clips, or a list of them. Unset: a generated squat with arm swings."
    )
    motion_fps: float | None = Field(None, ge=1, le=10_000, description="The frame rate of clips that give none.")
    motion_quaternion: Literal["xyzw", "wxyz"] | None = Field(
        None, description="The order of the root's quaternion in a table. Unset: the one that fits the floor."
    )
    accept_odd_clips: bool = Field(
        False, description="Train on clips that no robot could follow, and take one that gives no rate to have 30."
    )
    actions_from_clip: bool = Field(
        True, description="Whether an action moves a joint's target away from the clip's pose, or the standing pose."
    )
    evaluate_whole_clips: bool = Field(
        True, description="Whether `play` and the final evaluation run each clip from its start to its end."
    )


def terms_off(defaults: Mapping[str, object]) -> dict[str, object]:
    """Returns, for each term among these keys, the value that turns it off."""
    switches = {key: default for key, default in defaults.items() if key.startswith(_TERM_SWITCHES)}
    return {key: False if isinstance(default, bool) else 0.0 for key, default in switches.items()}


def with_defaults(model: type[Group], defaults: Mapping[str, object]) -> type[Group]:
    """Returns the model with these defaults for its `env.*` keys. A key that it lacks takes its default's type."""
    return _extended(model, keys.nested(defaults, "env."))


def _extended(model: type[Group], tree: Mapping[str, Any]) -> type[Group]:
    fields: dict[str, Any] = {}
    for name, default in tree.items():
        known = model.model_fields.get(name)
        if isinstance(default, Mapping):
            group = _extended(type(known.default) if known else Settings, default)
            fields[name] = (group, group())
        elif known:
            changed = copy.copy(known)
            annotation: Any = known.annotation
            changed.default = TypeAdapter(annotation).validate_python(default)
            fields[name] = (annotation, changed)
        else:
            fields[name] = (type(default), default)
    return create_model(model.__name__, __base__=model, **fields)
