"""Checks memory for all members together. Alone, each would see the same free memory and take it for its own."""

from collections.abc import Sequence

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.budget import Needs, Wish, total

# A member's two processes take at least this much once they have loaded torch.
_PROCESSES_BYTES = 300 * 2**20


def refuse_too_many_processes(count: int, free_on_host: int) -> None:
    """Comes before any member starts, since their start-up alone could use up the memory."""
    if count * _PROCESSES_BYTES > free_on_host:
        needed, fitting = count * _PROCESSES_BYTES, free_on_host // _PROCESSES_BYTES
        raise _refusal(count, needed, free_on_host, "of host memory just to start", f"At most {fitting}")


def refuse_what_does_not_fit(wishes: Sequence[Wish], free: Needs, held_on_device: int = 0) -> None:
    """`held_on_device` is what these members have taken so far, of which fewer members would leave their share free."""
    share = Needs(0, held_on_device // len(wishes))
    least, free = [total([wish.least, share]) for wish in wishes], total([free, *[share] * len(wishes)])
    needed = total(least)
    if needed.fit_in(free):
        return
    fitting = max(count for count in range(len(least)) if total(least[:count]).fit_in(free))
    if needed.device > free.device:
        raise _refusal(len(least), needed.device, free.device, "on the GPU", str(fitting))
    raise _refusal(len(least), needed.host, free.host, "of host memory", str(fitting))


def grant(wish: Wish, taken: Needs, promised: Needs, free: Needs) -> Needs | None:
    """Returns what a member may have, or None if it must wait. `promised` is the least that other waiting ones need."""
    if wish.preferred and total([wish.preferred, taken, promised]).fit_in(free):
        return wish.preferred
    # With no other member to wait for, its own check decides.
    return wish.least if total([wish.least, taken]).fit_in(free) or not any(taken) else None


def _refusal(count: int, needed: int, free: int, where: str, fitting: str) -> InputError:
    return InputError(
        Reason.INSUFFICIENT_MEMORY,
        f"{count} members need at least {needed:,} bytes ({needed / 2**30:,.2f} GiB) {where}, and {free:,} are free. "
        f"{fitting} of them would fit. Run fewer at once, "
        "or lower algo.replay_buffer_n, algo.num_envs or algo.batch_size.",
    )
