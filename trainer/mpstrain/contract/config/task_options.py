"""Defines the `env.*` keys of the built-in tasks. It imports no torch, so that a typo is refused at once."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, create_model

from mpstrain.contract.config.keys import Settings


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("write it as [low, high]")
    return bounds


# A key with this mark names a file. A run records its absolute path.
IS_FILE = "names a file"
File = Annotated[str | None, IS_FILE]
Factor = Annotated[float, Field(gt=0, le=10)]
Factors = Annotated[tuple[Factor, Factor], AfterValidator(_ordered)]


class Randomize(Settings):
    friction: Factors | None = Field(None, description="[low, high] of each world's sliding friction.")
    mass: Factors | None = Field(None, description="[low, high] of a factor on each body's mass.")
    center_of_mass: float = Field(0, ge=0, le=0.2, description="Most metres to shift the torso's, per axis.")
    gains: Factors | None = Field(None, description="[low, high] of factors on each joint's kp and kv.")
    push_speed: float = Field(0, ge=0, le=10, description="Most m/s per axis of a push, every 5 s on average.")
    action_delay: int = Field(0, ge=0, le=10, description="Most control steps that an episode's actions lag.")


def _weights(name: str, **defaults: float) -> Any:
    fields: dict[str, Any] = {
        term: (float, Field(weight, description="This reward term's weight.")) for term, weight in defaults.items()
    }
    return create_model(name, __base__=Settings, **fields)


WalkRewards = _weights(
    "WalkRewards",
    velocity=2,
    yaw_rate=1.5,
    foot_height=5,
    alive=10,
    sway=-1,
    tilt=-10,
    action_rate=-4,
    foot_tilt=-20,
    pose=-0.5,
)
TrackingRewards = _weights(
    "TrackingRewards",
    anchor_position=1,
    anchor_rotation=0.5,
    body_position=2,
    body_rotation=1,
    body_velocity=1,
    body_spin=1,
    action_rate=-0.1,
    joint_limits=-2,
    contacts=-0.1,
)


class G1Options(Settings):
    model_file: File = Field(None, description="The robot's MJCF. Unset: mjlab's, or else Menagerie's.")
    max_contacts: int = Field(128, ge=1, le=10_000, description="On mjwarp: room for contacts, for each world.")
    max_constraints: int = Field(256, ge=1, le=10_000, description="On mjwarp: room for constraint rows in a world.")
    randomize: Randomize = Randomize()
    rewards: Settings


class WalkOptions(G1Options):
    rewards: WalkRewards = WalkRewards()  # type: ignore[valid-type]


class TrackingOptions(G1Options):
    motion_file: File = Field(None, description="An NPZ clip. Unset: a generated squat with arm swings.")
    rewards: TrackingRewards = TrackingRewards()  # type: ignore[valid-type]
