"""How the plugin makes packs, starts them from earlier ones, and retries them."""

import pytest

from kubectl_mpstrain import resume, upload, variants
from kubectl_mpstrain.locate import Run
from mpstrain.api.errors import InputError
from mpstrain.config.members import member_names, parse_sweeps
from tests.operator.world import resource, with_job

CLAIM = "run-1a2b3c4d"


def packed(*sweeps, size=2, **spec):
    return variants.expand(resource(**spec), {}, parse_sweeps(sweeps), size)


@pytest.fixture
def earlier():
    """Member seed-1 has finished, seed-2 failed after a checkpoint, and seed-3 before any."""
    world = with_job(members=[{"name": f"seed-{seed}", "seed": seed} for seed in (1, 2, 3)], backoffLimit=0)
    failed = {"state": "failed", "progress": {"total": 99}}
    world.attempt(1, members={"seed-2": failed, "seed-3": failed | {"last_checkpoint": None}})
    return world.resource


def test_a_sweep_is_cut_into_packs_whose_members_are_named_by_their_values():
    first, second = (found["spec"]["members"] for found in packed("seed=1,2,3", "algo.tau=0.5"))
    assert [member["name"] for member in first] == ["seed-1-tau-0-5", "seed-2-tau-0-5"]
    assert second == [{"name": "seed-3-tau-0-5", "seed": 3, "overrides": {"algo.tau": "0.5"}}]


def test_names_that_would_be_too_long_or_alike_are_told_apart():
    names = member_names([{"env.x": value} for value in ("1", "-1", "y" * 40, "y" * 41, "\u00e9")])
    assert (len(set(names)), max(map(len, names))) == (5, 32)


@pytest.mark.parametrize(("sweeps", "words"), [((), "without --sweep"), (("device=cpu,cuda",), "share their device")])
def test_a_pack_needs_a_sweep_over_what_members_can_differ_in(sweeps, words):
    with pytest.raises(InputError, match=words):
        packed(*sweeps)


def test_a_retry_gives_each_member_its_own_state_if_it_has_any(earlier):
    members = resume.successor(earlier, {})["spec"]["members"]
    assert [member.get("initFrom", {}).get("path") for member in members] == [
        f"{CLAIM}/seed-1",
        f"{CLAIM}/seed-2",
        None,
    ]


def test_from_a_pack_takes_the_named_member_or_each_namesake_and_never_guesses(earlier):
    def started(member, sweep):
        (new,) = packed(sweep, storage={"claimName": CLAIM})
        upload.start_from(None, upload.Source(Run.of(earlier), member, True), [new], None)
        return [part.get("initFrom", {}).get("path") for part in (new["spec"], *new["spec"]["members"])]

    assert started("seed-2", "seed=7,8") == [f"{CLAIM}/seed-2", None, None]
    assert started(None, "seed=1,2") == [None, f"{CLAIM}/seed-1", f"{CLAIM}/seed-2"]
    with pytest.raises(InputError, match="--from run/seed-1"):
        started(None, "seed=2,3")
