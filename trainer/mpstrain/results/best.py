"""Chooses a run's best policy. A peak in training is often luck, so the last one is best until it is beaten."""

from collections.abc import Callable, Sequence
from functools import cache

from mpstrain.results.evaluate import Played
from mpstrain.run.snapshot import Snapshot

# An earlier policy must win by this share of the score, in each of these evaluations.
_MARGIN, _ROUNDS = 0.01, 3


def choose(
    last: Snapshot, earlier: Sequence[Snapshot], play: Callable[[Snapshot, int], Played]
) -> tuple[Played, Snapshot]:
    """Returns the last policy's evaluation, and the best policy. `play` takes the number of a set of episodes."""
    policies = {policy.header.policy_sha256: policy for policy in (*earlier, last)}

    @cache
    def played(name: str, number: int) -> Played:
        return play(policies[name], number)

    def wins(name: str, number: int) -> bool:
        held, found = played(best, number).score, played(name, number).score
        return held is not None and found is not None and found > held + _MARGIN * abs(held)

    best = last.header.policy_sha256
    evaluation = played(best, 0)
    for name in [name for name in policies if name != best]:
        if all(wins(name, number) for number in range(_ROUNDS)):
            best = name
    return evaluation, policies[best]
