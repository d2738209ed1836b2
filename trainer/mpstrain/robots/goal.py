"""A goal is what the robot is asked to do, such as to follow commands or a clip. It also says where episodes start."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mpstrain.contract.config.task_options import RobotOptions
from mpstrain.env import Mirror
from mpstrain.execution.episodes import Episodic
from mpstrain.robots.world import Constants, World


class Start(NamedTuple):
    """Holds a start for every environment."""

    qpos: Tensor
    qvel: Tensor
    # These are the first values of the goal's entries in the episodes' state.
    state: dict[str, Tensor]


class Goal(ABC):
    """A goal keeps what changes in the episodes' state, which checkpoints hold."""

    @abstractmethod
    def start(self) -> Start: ...

    @abstractmethod
    def advance(self) -> None:
        """Moves on by one control step, before the terms judge that step."""

    @abstractmethod
    def is_over(self, world: World, timed_out: Tensor) -> Tensor:
        """Returns where the episode is cut off."""

    @abstractmethod
    def conclude(self, world: World) -> None:
        """Ends a step that the terms have judged, before the robot observes."""

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """Returns what a controller needs to know of the goal, for `policy.json`."""

    @abstractmethod
    def pose_at_no_action(self) -> Tensor:
        """Returns the joints' targets from which the action that reaches the motors in this step is counted."""

    def clock_mirror(self) -> Mirror | None:
        """Returns the mirror of the gait's clock, if the goal has a gait that looks the same in a mirror."""
        return None

    def begin_evaluation(self) -> int | None:
        """From now on, episodes are played to judge a policy. Returns their most steps, if they do not time out."""
        return None


class GoalKind(NamedTuple):
    options: type[RobotOptions]
    build: Callable[[Episodic, Constants, Any], Goal]
