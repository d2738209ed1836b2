"""What can be checked without a working mjlab. `make test-simulators` checks the rest beside the real one."""

from dataclasses import dataclass, field, replace
from importlib import metadata

import pytest
import torch

from mpstrain.api.errors import InputError, Reason
from mpstrain.config.keys import parse_assignments
from mpstrain.env import Context
from mpstrain.tasks.loader import build_environment
from mpstrain.tasks.mjlab_config import with_keys


@dataclass
class Term:
    weight: float = 1
    params: dict = field(default_factory=lambda: {"range": (-1.0, 1.0), "std": {".*_hip": 0.3}})

    def __post_init__(self):
        if self.weight > 100:
            raise ValueError("the weight is too large")


@dataclass
class Config:
    decimation: int = 4
    max_contacts: int | None = 35
    noisy: bool = True
    motion_file: str = ""
    clip: tuple[float, float] | None = None
    sensors: tuple[Term, ...] = (Term(), Term())
    rewards: dict[str, Term] = field(default_factory=lambda: dict.fromkeys(("upright", "pose"), Term()))


def configured(*words):
    return with_keys(Config(), parse_assignments(words), ["env.action_limit"])


def make(*words):
    context = Context(num_envs=1, seed=0, device=torch.device("cpu"), simulator="mjwarp")
    return build_environment("mjlab:Mjlab-Cartpole-Balance", parse_assignments(words), context)


def test_a_key_gives_its_field_a_value_of_the_fields_own_type():
    found = configured("env.decimation=2", "env.noisy=false", "env.motion_file=007", "env.clip=[-2,2]")
    assert found == replace(Config(), decimation=2, noisy=False, motion_file="007", clip=(-2, 2))


def test_an_optional_field_takes_null():
    assert configured("env.max_contacts=null").max_contacts is None


def test_a_key_reaches_into_dicts_and_tuples_and_removes_a_term():
    found = configured("env.sensors.1.params.range=[0,2]", "env.sensors.1.params.std=0.5", "env.rewards.pose=null")
    assert found.sensors == (Term(), Term(params={"range": (0, 2), "std": 0.5}))
    assert found.rewards == {"upright": Term(), "pose": None}


def test_a_key_changes_a_shared_term_only_where_it_names_it():
    assert configured("env.rewards.pose.weight=0.5").rewards == {"upright": Term(), "pose": Term(weight=0.5)}


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("env.rewards.uprigt.weight=0", "unknown key env.rewards.uprigt. Did you mean env.rewards.upright"),
        ("env.rewards.speed.weight=0", "Under env.rewards there are upright, pose"),
        ("env.action_limt=1", "Did you mean env.action_limit"),
        ("env.decimation.steps=1", "env.decimation is 4, which has no parts"),
        ("env.decimation=2.5", "it takes a whole number"),
        ("env.noisy=2", "it takes true or false"),
        ("env.rewards.pose.weight=true", "it takes a number"),
        ("env.rewards.pose.params.range=[a,b]", r"it takes a list like \[-1.0, 1.0\]"),
        ("env.rewards.pose=2", "it takes keys of its own, which are weight, params"),
        ("env.rewards=null", "it takes keys of its own, which are upright, pose"),
        ("env.rewards.pose.weight=101", "mjlab says: the weight is too large"),
        ("env.scene.num_envs=8", "Set algo.num_envs"),
        ("env.auto_reset=true", "must stay false"),
    ],
)
def test_a_bad_key_is_refused_with_advice(word, said):
    with pytest.raises(InputError, match=said):
        configured(word)


@pytest.mark.parametrize("limit", ["0", "inf"])
def test_the_bounds_of_actions_must_be_finite_and_apart(limit):
    with pytest.raises(InputError, match=r"env\.action_limit cannot be"):
        make(f"env.action_limit={limit}")


def test_an_mjlab_beside_a_mujoco_that_it_does_not_take_is_refused(tmp_path, monkeypatch):
    info = tmp_path / "mjlab-9.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mjlab\nVersion: 9\nRequires-Dist: mujoco~=2.3.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError) as refused:
        make()
    assert refused.value.reason == Reason.INVALID_TASK
    assert f"mjlab 9, which needs mujoco~=2.3.0, but {metadata.version('mujoco')} is installed" in refused.value.message


def test_a_missing_mjlab_is_refused_with_the_command_that_installs_it(monkeypatch):
    def find_nothing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "distribution", find_nothing)
    with pytest.raises(InputError, match=r'not installed. Run `pip install "\.\[mjlab\]"`'):
        make()
