"""Says what a run needs of the host's and the device's memory, in a form in which several runs' needs can be added."""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Needs(NamedTuple):
    host: int
    device: int

    def fit_in(self, free: "Needs") -> bool:
        return self.host <= free.host and self.device <= free.device


class Wish(NamedTuple):
    """A member tells its pack this once its task is built, and before it allocates its replay.

    It counts what is still to come. What the member holds already shows in the free memory.
    """

    least: Needs
    # This is what it would take to keep the replay on the device, if that is a choice.
    preferred: Needs | None
    free_on_device: int | None


# This returns once the run may allocate, and says whether it may have what it prefers. It may raise InputError.
Admission = Callable[[Wish], bool]


def total(needs: Iterable[Needs]) -> Needs:
    listed = list(needs)
    return Needs(sum(need.host for need in listed), sum(need.device for need in listed))
