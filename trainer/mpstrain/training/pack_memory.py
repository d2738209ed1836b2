"""Checks memory for a pack's members together, since each alone would take the same free memory for its own."""

from collections.abc import Mapping, Sequence

from mpstrain.api.errors import InputError, Reason
from mpstrain.cuda import nvml
from mpstrain.host import resources
from mpstrain.host.resources import Needs, Wish, total
from mpstrain.training.member import Member

# A member's two processes take at least this much once they have loaded torch.
_PROCESSES_BYTES = 300 * 2**20


class MemoryBroker:
    def __init__(self, free_on_gpus: Mapping[str, int]) -> None:
        self._free_at_first = free_on_gpus
        # These would be free if the members had built their tasks, and had allocated no replay.
        self._free_on_host: int | None = None
        self._free_on: dict[str, int] = {}

    def share(self, running: Sequence[Member]) -> None:
        """Answers those that wait, as far as there is room. Raises InputError if the first ones cannot all fit."""
        waiting = {member: member.wish for member in running if member.wish and not member.granted}
        is_first = self._free_on_host is None
        if not waiting or (is_first and len(waiting) < len(running)):
            return
        if self._free_on_host is None:
            self._free_on_host = resources.free_memory()
        for gpu in dict.fromkeys(map(_gpu_of, waiting)):
            wishes = [wish for member, wish in waiting.items() if _gpu_of(member) == gpu]
            self._measure(gpu, wishes, [member for member in running if _gpu_of(member) == gpu])
            if is_first:
                held = max(0, self._free_at_first.get(gpu, 0) - self._free_on[gpu])
                refuse_what_does_not_fit(wishes, Needs(self._free_on_host, self._free_on[gpu]), held)
        if is_first:
            on_host = [Wish(Needs(wish.least.host, 0), None, None) for wish in waiting.values()]
            refuse_what_does_not_fit(on_host, Needs(self._free_on_host, 0))
        for member, wish in waiting.items():
            gpu = _gpu_of(member)
            taken = _seen_from(gpu, {other: other.granted for other in running if other.granted})
            others = {other: theirs.least for other, theirs in waiting.items() if other != member and not other.granted}
            if granted := grant(wish, taken, _seen_from(gpu, others), Needs(self._free_on_host, self._free_on[gpu])):
                member.granted = granted
                member.decide(granted == wish.preferred)

    def _measure(self, gpu: str, wishes: Sequence[Wish], members: Sequence[Member]) -> None:
        # Unlike the members' own figures, this is of one moment, with every context and simulator in it.
        free_now = nvml.free_memory().get(gpu) if gpu in self._free_at_first else None
        if free_now is None:
            self._free_on.setdefault(gpu, min(wish.free_on_device or 0 for wish in wishes))
        else:
            allocated = total(member.granted for member in members if member.granted and member.has_begun)
            self._free_on[gpu] = free_now + allocated.device


def _gpu_of(member: Member) -> str:
    sharing = member.report.cuda_process_sharing
    return (sharing and sharing.learner_gpu_uuid) or ""


def _seen_from(gpu: str, needs: Mapping[Member, Needs]) -> Needs:
    """All members share the host's memory, and only those on one GPU share that GPU's."""
    return total(own if _gpu_of(member) == gpu else Needs(own.host, 0) for member, own in needs.items())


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
