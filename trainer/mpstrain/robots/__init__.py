"""This is the public interface for legged robots. A robot is data, and a task is a list of named terms.

`--task module:name` trains a `Task`, on MuJoCo or MuJoCo Warp, with the recipe of the built-in task that it is like.
The modules of this package are private: import these names from here.
"""

from mpstrain.robots.events import Models
from mpstrain.robots.g1 import G1, G1_TRACKING, G1_WALK
from mpstrain.robots.go1 import GO1, GO1_WALK
from mpstrain.robots.go2 import GO2, GO2_WALK
from mpstrain.robots.robot import Motor, Robot
from mpstrain.robots.scaling import velocity_task
from mpstrain.robots.task import Task
from mpstrain.robots.terms import Change, Command, Event, Measure, Observed, Reward, Termination, Variable
from mpstrain.robots.tracking import tracking_task
from mpstrain.robots.world import World

__all__ = [
    "G1",
    "G1_TRACKING",
    "G1_WALK",
    "GO1",
    "GO1_WALK",
    "GO2",
    "GO2_WALK",
    "Change",
    "Command",
    "Event",
    "Measure",
    "Models",
    "Motor",
    "Observed",
    "Reward",
    "Robot",
    "Task",
    "Termination",
    "Variable",
    "World",
    "tracking_task",
    "velocity_task",
]
