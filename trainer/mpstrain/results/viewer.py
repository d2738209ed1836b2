"""Plays a robot's policy in MuJoCo's own viewer, in real time, where keys steer a walking one."""

import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable

import glfw
import mujoco
import mujoco.viewer
import torch
from torch import Tensor

from mpstrain.config.keys import invalid
from mpstrain.config.task_options import VelocityOptions
from mpstrain.env import Environment
from mpstrain.robots.camera import distance_for
from mpstrain.robots.environment import RobotEnvironment
from mpstrain.robots.robot import CONTROL_HZ

log = logging.getLogger(__name__)

# Each key moves one part of the command one way. The viewer has its own uses for the letters.
_MOVES = {
    glfw.KEY_UP: (0, 1),
    glfw.KEY_DOWN: (0, -1),
    glfw.KEY_HOME: (1, 1),
    glfw.KEY_END: (1, -1),
    glfw.KEY_LEFT: (2, 1),
    glfw.KEY_RIGHT: (2, -1),
}
_PRESSES_TO_A_LIMIT = 4
_HELP = "Up and Down: speed. Left and Right: turn. Home and End: sideways. Enter: stand. Close the window to stop."


class Joystick:
    """Keeps the command within the ranges that the policy was trained on."""

    def __init__(self, options: VelocityOptions, command: list[float]) -> None:
        self._ranges, self.command = (options.commands.vx, options.commands.vy, options.commands.yaw_rate), command

    def press(self, key: int) -> None:
        command = [0.0] * 3 if key == glfw.KEY_ENTER else [*self.command]
        if key in _MOVES:
            part, way = _MOVES[key]
            low, high = self._ranges[part]
            moved = command[part] + way * max(-low, high) / _PRESSES_TO_A_LIMIT
            command[part] = round(min(max(moved, low), high), 6)
        if command != self.command:
            self.command = command
            log.info("command: %.2f m/s forward, %.2f m/s left, %.2f rad/s", *command)


@torch.no_grad()
def view(environment: Environment, act: Callable[[Tensor], Tensor], command: list[float], steps: int | None) -> None:
    """Returns when the window is closed, or after this many steps."""
    if not isinstance(environment, RobotEnvironment):
        raise invalid("--viewer is for a task of mpstrain.robots. Use --video for this one.")
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise invalid("--viewer needs a screen, and DISPLAY is not set. Use --video, or `ssh -X`.")
    robot_model, options, the_one = environment.robot_model, environment.options, torch.ones(1, dtype=torch.bool)
    joystick = Joystick(options, command) if isinstance(options, VelocityOptions) else None
    model, threads = robot_model.visible_model(), set(threading.enumerate())
    data = mujoco.MjData(model)
    environment.begin_evaluation()
    observation = environment.reset(the_one).actor
    try:
        window = mujoco.viewer.launch_passive(
            model, data, key_callback=joystick and joystick.press, show_left_ui=False, show_right_ui=False
        )
    except RuntimeError as error:
        raise invalid(f"the viewer did not open: {error}. On macOS, run `mjpython -m mpstrain play`.") from None
    with window:
        window.cam.type, window.cam.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, robot_model.base
        window.cam.distance, window.cam.elevation = 1.5 * distance_for(robot_model), -20
        log.info("%s", _HELP if joystick else "Close the window to stop.")
        for _ in itertools.islice(iter(window.is_running, False), steps):
            due = time.monotonic() + 1 / CONTROL_HZ
            if joystick:
                environment.state["command"].copy_(torch.tensor(joystick.command))
            step = environment.step(act(observation))
            has_ended = step.terminated | step.truncated
            observation = (environment.reset(the_one) if has_ended else step.observation).actor
            with window.lock():
                data.qpos = environment.simulator.coordinates().qpos[0].numpy()
                mujoco.mj_forward(model, data)
            window.sync()
            time.sleep(max(0, due - time.monotonic()))
    # Python would otherwise end while the viewer's thread still draws, and crash.
    for thread in set(threading.enumerate()) - threads:
        thread.join(5)
