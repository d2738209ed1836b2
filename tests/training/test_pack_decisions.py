"""What a pack decides before and between its members, and how it is timed."""

import pytest

from mpstrain.api.errors import InputError
from mpstrain.api.report import Progress
from mpstrain.cli.bench import members
from mpstrain.host.resources import Needs, Wish
from mpstrain.training import pack_memory as pack
from tests.programs import mpstrain, training

NOTHING = Needs(0, 0)


def test_a_pack_that_cannot_fit_says_where_and_how_many_would():
    wishes = [Wish(Needs(10, 30), None, 100)] * 4
    with pytest.raises(InputError, match=r"4 members need at least 120 bytes .* on the GPU.* 3 of them would fit"):
        pack.refuse_what_does_not_fit(wishes, Needs(100, 100))
    with pytest.raises(InputError, match=r"40 bytes .* of host memory.* 2 of them would fit"):
        pack.refuse_what_does_not_fit(wishes, Needs(25, 120))
    with pytest.raises(InputError, match=r"at least 200 bytes .* on the GPU, and 100 are free. 2 of them would fit"):
        pack.refuse_what_does_not_fit(wishes, Needs(100, 20), held_on_device=80)
    with pytest.raises(InputError, match="At most 3 of them would fit"):
        pack.refuse_too_many_processes(8, 2**30)


def test_a_member_keeps_its_replay_on_the_gpu_only_if_the_others_still_fit_and_waits_if_it_does_not_fit_at_all():
    wish, free = Wish(Needs(1, 10), Needs(1, 60), 100), Needs(9, 100)
    assert pack.grant(wish, NOTHING, Needs(4, 40), free) == wish.preferred
    assert pack.grant(wish, NOTHING, Needs(4, 41), free) == wish.least
    assert pack.grant(wish, Needs(1, 91), NOTHING, free) is None


def test_only_the_stretch_in_which_all_members_train_is_timed():
    def sightings():
        # The first has 100 steps a second alone, and 50 once the second, which has 20, has begun at 5 s.
        for tick in range(1000):
            steps = 100 * min(tick // 10, 5) + 50 * max(tick // 10 - 5, 0), 20 * max((tick + 3) // 10 - 5, 0)
            yield members.Sighting(tick / 10, [Progress(iteration=done, total=10**6, env_steps=done) for done in steps])

    assert members.steady_rates(sightings(), warm_up=1, seconds=4) == pytest.approx([50, 20])


def test_the_gain_is_the_largest_packs_over_the_faster_run_alone():
    rates = {(1, "default"): 100, (1, "mps"): 120, (4, "default"): 130, (4, "mps"): 228}
    runs = [{"members": count, "arm": arm, "steps_per_s": rate} for (count, arm), rate in rates.items()]
    assert members.table(members.compare(runs, 100)).endswith("by +90.0%, which misses +100%.")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--parallel=2"], "no effect on a run that has no members"),
        (["--sweep=training.device=cpu,cuda"], "share their device"),
        (["--sweep=seed=1,2", "algo.seed=3"], "both set and swept"),
        (["--sweep=algo.gamma=0.9,2"], "member gamma-2: algo.gamma cannot be"),
        (["--gpus=all"], "--gpus has no effect on a run that has no members"),
        (["--sweep=seed=1,2", "--gpus=first"], "Give all, or numbers"),
        (["--sweep=seed=1,2", "--gpus=all", "training.device=cpu"], "gives each member its GPU"),
        (["--sweep=seed=1,2", "--parallel=9"], "Give 8 at most"),
        (["--member={}"], "name is required"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_anything_is_written(tmp_path, words, cause):
    assert cause in mpstrain(*training(tmp_path / "pack"), *words, code=2).stderr
    assert not list(tmp_path.iterdir())
