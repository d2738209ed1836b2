"""Says what a clip holds, and films it on its robot."""

import contextlib
from pathlib import Path

import numpy as np

from mpstrain.results import video
from mpstrain.robots.camera import Camera
from mpstrain.robots.clips import Clip
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ


def describe(clip: Clip) -> dict[str, object]:
    motion = clip.motion
    heights, steps = motion.qpos[:, 2], np.diff(motion.qpos[:, :2], axis=0)
    return {
        "layout": clip.layout,
        "frames": len(motion.qpos),
        "fps": motion.fps,
        "seconds": motion.seconds,
        "metres_travelled": float(np.linalg.norm(steps, axis=1).sum()),
        "lowest_root_m": float(heights.min()),
        "highest_root_m": float(heights.max()),
    }


def film(clip: Clip, robot_model: RobotModel, path: Path) -> None:
    """Films the frames that training would follow."""
    with contextlib.ExitStack() as stack:
        recorder = stack.enter_context(video.Recorder(path, CONTROL_HZ))
        with video.named_drawing_errors():
            camera = stack.enter_context(contextlib.closing(Camera(robot_model)))
        for qpos in clip.motion.resampled(CONTROL_HZ).qpos:
            recorder.add(camera.draw(qpos))
