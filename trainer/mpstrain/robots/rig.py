"""A rig is a robot's compiled model on its ground, with the facts that a task reads from it."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.env import Mirror
from mpstrain.robots import ground
from mpstrain.robots.model import build_spec, compile_spec, count_ground_contacts, motor_of
from mpstrain.robots.robot import Robot, first_match, refusal

log = logging.getLogger(__name__)

Floats = NDArray[np.float64]


class Foot(NamedTuple):
    body: int
    # This is the foot's place in its body's frame.
    offset: Floats
    # This is its place beside the base, in the standing pose.
    stance: Floats
    # This is 1 on the left and -1 on the right. A compiled step cannot take a number out of a NumPy array.
    side: float
    # This is its height when the robot stands.
    rest_height: float


class Rig:
    def __init__(self, robot: Robot, model_file: str | None = None, rough_height: float | None = None) -> None:
        self.robot, self.model_file, self._rough_height = robot, model_file, rough_height
        self._spec = build_spec(robot, model_file)
        flat = compile_spec(self._spec)
        self.base = int(flat.jnt_bodyid[0])
        self.joints = [flat.joint(index).name for index in range(1, flat.njnt)]
        self.motors = [motor_of(robot, joint) for joint in self.joints]
        self.standing_pose = [first_match(robot.standing_pose, joint, 0.0) for joint in self.joints]
        sunk = mujoco.MjData(flat)
        sunk.qpos = 0, 0, 0, 1, 0, 0, 0, *self.standing_pose
        mujoco.mj_forward(flat, sunk)
        touching_height = max(self._depth_of_foot(flat, sunk, name) for name in robot.feet)
        self.standing_height = touching_height if robot.standing_height is None else robot.standing_height
        self.feet = [self._foot(flat, sunk, name, touching_height) for name in robot.feet]
        self.joint_mirror = self._mirror_joints(sunk.xaxis[1:], flat.jnt_type[1:]) if robot.mirror else None
        self.foot_mirror = Mirror(self._twins(robot.feet), [1.0] * len(robot.feet)) if robot.mirror else None

        if not self._shape_ground(self._spec, flat) and len(obstacles := ground.fixtures(flat)):
            log.warning(
                "the model holds fixed geoms that the robot can run into, %d in all, so its floor is not flat. "
                "If they are not meant, use the robot's own file and not a scene.",
                len(obstacles),
            )
        self.model = compile_spec(self._spec)
        self.height_map = ground.height_map(self.model)

    def body(self, name: str) -> int:
        if (found := mujoco.mj_name2id(self.model, mujoco.mjtObj.mjOBJ_BODY, name)) < 0:
            raise refusal(f"the model of {self.robot.name} has no body {name}. It has {_bodies(self.model)}.")
        return int(found)

    def joints_matching(self, pattern: str) -> list[int]:
        try:
            found = [index for index, name in enumerate(self.joints) if re.search(pattern, name)]
        except re.error as error:
            raise refusal(f"{pattern!r:.80} is no regular expression: {error}. Write it as in knee|ankle.") from None
        if not found:
            raise refusal(f"no joint matches {pattern!r:.80}. The joints are {', '.join(self.joints)}.")
        return found

    def add_contact_sensors(self) -> None:
        """Makes the model count its contacts with the ground: all of them, each foot's, and then each hand's."""
        bodies = [*(foot.body for foot in self.feet), *map(self.body, self.robot.hands)]
        count_ground_contacts(self._spec, self.model.body(self.base).name, [self.model.body(b).name for b in bodies])
        self.model = compile_spec(self._spec)

    def visible_model(self) -> mujoco.MjModel:
        spec = build_spec(self.robot, self.model_file, visible=True)
        self._shape_ground(spec, compile_spec(spec))
        return compile_spec(spec)

    def _shape_ground(self, spec: mujoco.MjSpec, flat: mujoco.MjModel) -> bool:
        """Returns whether the model brings its own ground."""
        has_own = ground.lower_floor_beneath_own_ground(spec, flat)
        if self._rough_height is not None:
            if has_own:
                raise refusal("the model brings its own ground, so env.terrain=rough would lie beneath it. Use flat.")
            ground.roughen(spec, self._rough_height)
        return has_own

    def _locate(self, model: mujoco.MjModel, foot: str) -> tuple[int, Floats]:
        if (site := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, foot)) >= 0:
            return int(model.site_bodyid[site]), model.site_pos[site].copy()
        if (body := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, foot)) >= 0:
            return int(body), np.zeros(3)
        raise refusal(f"the model of {self.robot.name} has no site or body {foot}. Its bodies are {_bodies(model)}.")

    def _depth_of_foot(self, model: mujoco.MjModel, sunk: mujoco.MjData, foot: str) -> float:
        """Returns how far the foot reaches into the floor while the base is level with it."""
        pairs, body = sunk.contact.geom, self._locate(model, foot)[0]
        of_foot = (model.body_weldid[model.geom_bodyid[pairs]] == model.body_weldid[body]).any(axis=1)
        depths = -sunk.contact.dist[of_foot & (pairs == model.geom(ground.FLOOR).id).any(axis=1)]
        if not len(depths):
            raise refusal(
                f"the foot {foot} cannot touch the floor, so the robot would fall through it. Give the foot a geom "
                "whose contype or conaffinity is 1, or use the scene file that pairs the feet with a floor."
            )
        return float(depths.max())

    def _foot(self, model: mujoco.MjModel, sunk: mujoco.MjData, name: str, touching_height: float) -> Foot:
        body, offset = self._locate(model, name)
        stance = sunk.xpos[body] + sunk.xmat[body].reshape(3, 3) @ offset
        return Foot(
            body, offset, stance, float(np.copysign(1, stance[1])), round(float(stance[2]) + touching_height, 3)
        )

    def _mirror_joints(self, axes: Floats, kinds: NDArray[np.int32]) -> Mirror:
        # A mirror in the plane y = 0 turns a direction's y around, and an axis of rotation's x and z.
        mirrored = axes * np.where(kinds[:, None] == mujoco.mjtJoint.mjJNT_HINGE, [-1, 1, -1], [1, -1, 1])
        twins = self._twins(self.joints)
        signs = (mirrored * axes[twins]).sum(axis=1)
        pose = np.array(self.standing_pose)
        if (wrong := np.flatnonzero((np.abs(signs) < 0.99) | ~np.isclose(np.sign(signs) * pose[twins], pose))).size:
            raise refusal(
                f"the joint {self.joints[wrong[0]]} does not mirror {self.joints[twins[wrong[0]]]} "
                "in its axis or its standing pose. Mend the robot's `standing_pose` or `mirror`, or set that to None."
            )
        return Mirror(twins, np.sign(signs))

    def _twins(self, names: Sequence[str]) -> list[int]:
        """Returns where each name's twin stands. A name with no twin, such as a waist's, is its own."""
        assert self.robot.mirror
        one, other = self.robot.mirror
        twins = [
            next((names.index(twin) for twin in _swapped(name, one, other) if twin in names), index)
            for index, name in enumerate(names)
        ]
        if twins == list(range(len(names))) and len(names) > 1:
            raise refusal(
                f"the words {self.robot.mirror} pair up none of {', '.join(names)}. Mend the robot's `mirror`."
            )
        return twins


def _swapped(name: str, one: str, other: str) -> list[str]:
    """Returns the name with one of the two words swapped, for each place where it has one."""
    return [
        name[:at] + new + name[at + len(old) :]
        for at in range(len(name))
        for old, new in ((one, other), (other, one))
        if name.startswith(old, at)
    ]


def _bodies(model: mujoco.MjModel) -> str:
    return ", ".join(model.body(index).name for index in range(1, model.nbody))
