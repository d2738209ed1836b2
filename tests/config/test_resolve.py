"""A run records all that decides it, and refuses at its start what could only fail later."""

import json
import shutil
import textwrap
from dataclasses import replace

import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.api.spec import Spec
from mpstrain.cli.bench.sharing import WORKLOADS
from mpstrain.config.config import Input, Inputs
from mpstrain.config.keys import under
from mpstrain.config.request import Request
from mpstrain.config.resolve import TaskFacts
from mpstrain.env import Context
from mpstrain.run import layout, records, snapshot
from mpstrain.tasks import loader, own
from tests.configs import resolved
from tests.programs import MPSTRAIN, mpstrain, summary, training
from tests.robots import placed
from tests.testbed.cache import REPOSITORY

STORED = REPOSITORY / "tests/formats/1/run"
# As the installed command does, this leaves the working directory off the path.
INSTALLED = (MPSTRAIN[0], "-P", *MPSTRAIN[1:])


def walk(keys=None, stored=None, changed_defaults=None):
    facts = TaskFacts(loader.LoadedTask("g1_walk_flat").facts.defaults | (changed_defaults or {}))
    return resolved(Request("g1_walk_flat", overrides=keys or {}), stored, "mujoco", task=facts)


def test_a_tasks_defaults_are_recorded_and_outlast_a_release_that_changes_them():
    first = walk({"env.rewards.tilt": "-3"})
    assert (first.values["env.rewards.sway"], first.values["env.rewards.tilt"]) == (-0.125, -3)
    assert walk(first.request().overrides, first, {"env.rewards.sway": 1}).values == first.values
    assert walk(changed_defaults={"env.rewards.sway": 1}).values["env.rewards.sway"] == 1
    with pytest.raises(InputError, match=r"env.rewards.tilt was -3.0 and is now -"):
        walk({}, first)


def stored_and_read(folder, config, values, number=3):
    records.write_config(folder, replace(config, values=values))
    file = folder / layout.CONFIG
    file.write_text(json.dumps(json.loads(file.read_text()) | {"schema_version": number}))
    return records.read_config(folder)


def test_a_run_of_format_1_which_recorded_no_default_keeps_that_releases_task(tmp_path):
    new = walk({"env.rewards.tilt": "-3"})
    values = {key: value for key, value in new.values.items() if not key.startswith("env.")}
    old = stored_and_read(tmp_path, new, values | {"env.rewards.tilt": "-3"}, number=1)
    resumed = walk(old.request().overrides, old)
    assert resumed.same_task(old)
    assert not new.same_task(old)
    kept = {"rewards.alive": 10, "rewards.tilt": -3, "commands.seconds": None, "terminations.fallen": True}
    assert {key: resumed.values[f"env.{key}"] for key in kept} == kept


def test_a_config_of_a_later_format_is_refused_as_newer(tmp_path):
    with pytest.raises(records.FromANewerRelease):
        stored_and_read(tmp_path, walk(), walk().values, number=4)


@pytest.mark.parametrize("task", ["g1_walk_flat", "go1_walk_flat", "mpstrain.robots:GO1_WALK"])
def test_a_term_that_is_newer_than_a_run_never_joins_it(tmp_path, task):
    facts, newer = (
        own.describe(task) if ":" in task else loader.LoadedTask(task).facts,
        ("env.rewards.slip", "env.observations.gravity", "env.terminations.fallen"),
    )
    new = resolved(Request(task), None, "mujoco", task=facts)
    old = stored_and_read(tmp_path, new, {key: value for key, value in new.values.items() if key not in newer})
    resumed = resolved(old.request(), old, "mujoco", task=facts)
    heir = resolved(Request(task), None, "mujoco", task=facts, init_from=old)
    for config in (resumed, heir):
        assert {key: value for key, value in config.env.items() if value != new.env[key]} == dict.fromkeys(newer, 0)
    with pytest.raises(InputError, match=r"env.rewards.slip was 0.0 and is now -"):
        resolved(Request(task, overrides={newer[0]: new.env[newer[0]]}), old, "mujoco", task=facts)


def test_a_parameter_that_is_newer_than_a_run_has_no_effect_on_it_whatever_the_recipe_says():
    key, request = "algo.algo_params.final_rate_share", Request("g1_walk_flat", "fastsac")
    new = resolved(request, None, "mujoco")
    old = replace(new, values={name: value for name, value in new.values.items() if name != key})
    assert new.values[key] < 1
    assert resolved(request, old, "mujoco").values[key] == 1


@pytest.mark.parametrize("task", ["g1_walk_flat", "g1_motion_tracking"])
def test_every_key_of_the_g1_has_a_value_for_runs_that_did_not_record_it(task):
    """Only the parameters of a term that is off may be missing."""
    stored = placed.stored_keys(task)
    missing = loader.LoadedTask(task).facts.defaults.keys() - stored.keys()
    assert not any(stored[f"env.rewards.{key.split('.')[-2]}"] for key in missing)


def test_a_configuration_of_format_2_keeps_its_defaults_and_its_working_directory(tmp_path):
    shutil.copy(REPOSITORY / "tests/formats/2/walk_config.json", tmp_path / layout.CONFIG)
    stored = records.read_config(tmp_path)
    facts = TaskFacts(loader.LoadedTask("g1_walk_flat").facts.defaults | {"env.rewards.alive": 1})
    config = resolved(stored.request(), stored, "mujoco", task=facts)
    assert config.values.items() >= stored.values.items()
    assert (stored.started_in.working_directory, config.values["env.rewards.alive"]) == ("/tmp/project", 10)


@pytest.mark.parametrize(
    ("task", "like", "expected"),
    [
        ("g1_walk_flat", None, "fastsac"),
        ("pendulum", None, "sac"),
        ("a:b", None, "sac"),
        ("a:b", "go1_walk_flat", "fastsac"),
    ],
)
def test_a_run_that_names_no_algorithm_takes_its_tasks(task, like, expected):
    resource = Spec(task=task).request()
    for request in (Request(task), resource):
        assert not any(word.startswith("--algo") for word in request.argv())
        assert resolved(request, None, "torch", task=TaskFacts(like=like)).algorithm == expected


def test_the_keys_of_a_robots_algorithm_pass_until_an_own_task_turns_out_to_be_no_robots():
    request = Request("a:b", overrides={"algo.algo_params.num_atoms": 11})
    robots = resolved(request, None, "torch", task=TaskFacts(like="go1_walk_flat"))
    assert (request.likely_algorithm(), robots.values["algo.algo_params.num_atoms"]) == ("fastsac", 11)
    with pytest.raises(InputError, match=r"unknown key algo\.algo_params\.num_atoms"):
        resolved(request, None, "torch")


def test_a_run_that_names_no_algorithm_keeps_that_of_the_networks_that_it_goes_on_with():
    stored = records.read_config(STORED)
    resumed = Request("pendulum", overrides=stored.request().overrides)
    heir = Request("pendulum", overrides={"training.init_from": str(STORED)})
    assert resolved(resumed, stored, "torch").algorithm == "fastsac"
    assert resolved(heir, init_from=snapshot.config_at(heir.training.init_from)).algorithm == "fastsac"


def test_an_algorithm_with_no_proven_recipe_is_refused_unless_the_user_or_a_stored_run_gives_the_sizes():
    sizes = {"algo.num_envs": 8, "algo.batch_size": 8, "algo.updates_per_step": 1}
    with pytest.raises(InputError, match=r"sac has no recipe for g1_walk_flat.* get fastsac, or set algo\.max_iter"):
        resolved(Request("g1_walk_flat", "sac", None, sizes), None, "mujoco")
    run = resolved(Request("g1_walk_flat", "sac", None, sizes | {"algo.max_iterations": 99}), None, "mujoco")
    by_its_recipe = replace(run, given=[])
    assert resolved(Request("g1_walk_flat"), by_its_recipe, "mujoco").values == run.values


@pytest.mark.parametrize("task", ["g1_walk_flat", "go1_walk_flat", "g1_motion_tracking"])
def test_a_gpu_learns_by_the_very_settings_that_have_been_run_on_the_cpu(task):
    cpu, gpu = (resolved(Request(task), None, "mjwarp", gpu=gpu).values for gpu in (False, True))
    assert {key for key in cpu if cpu[key] != gpu[key]} == {"training.replay_pipeline"}


@pytest.mark.parametrize(("name", "sizes"), [("walking", (98, 104)), ("tracking", (160, 289))])
def test_a_published_workload_keeps_its_observations(name, sizes):
    workload = WORKLOADS[name]
    context = Context(num_envs=1, seed=0, device=torch.device("cpu"), simulator="mujoco")
    spec = loader.build_environment(workload.task, under("env", workload.keys), context).spec
    assert (spec.obs_dim, spec.critic_obs_dim) == sizes
    assert workload.request("sac", None, {}).check()["algo.num_envs"] == 2048


def test_a_relative_file_is_found_from_elsewhere_and_after_its_project_has_moved(tmp_path, monkeypatch):
    project, keys = tmp_path / "project", {"env.model_file": "robots/g1.xml", "training.init_from": "../earlier"}
    for folder in (project, tmp_path):
        (folder / "robots").mkdir(parents=True)
        (folder / "robots/g1.xml").touch()
    monkeypatch.chdir(project)
    run = walk(keys)
    assert run.values["training.init_from"] == str(tmp_path / "earlier")
    monkeypatch.chdir(tmp_path)
    assert run.env["env.model_file"] == str(project / "robots/g1.xml")
    with pytest.raises(InputError, match=r"env.model_file was .*project/robots"):
        walk(keys, run)
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert run.env["env.model_file"] == str(tmp_path / "moved/robots/g1.xml")
    assert walk(keys, run).same_task(run)


@pytest.mark.parametrize(("steps", "least"), [(1, 11), (4, 4)])
def test_a_run_that_would_end_before_its_first_update_is_refused(steps, least):
    keys = {"training.env_steps_per_sync": steps, "algo.learning_starts": 10}
    walk(keys | {"algo.max_iterations": least})
    with pytest.raises(InputError, match=f"before its first update.* at iteration {least},"):
        walk(keys | {"algo.max_iterations": least - 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("pendulum", {"algo.batch_size": "1e9"}),
        ("gym:Pendulum-v1", {"algo.num_envs": "1e9"}),
        ("pendulum", {"algo.batch_size": "1e7", "algo.algo_params.critic_layers": "[2048,2048,2048]"}),
    ],
)
def test_a_size_that_cannot_fit_exits_2_with_the_bytes(tmp_path, task, keys):
    said = mpstrain(*training(tmp_path, keys, task), code=2).stderr
    assert "InsufficientMemory: the run needs at least" in said
    assert "Traceback" not in said


@pytest.mark.slow
def test_an_own_task_resumes_and_plays_from_anywhere_with_its_first_defaults_and_files(tmp_path):
    project, elsewhere, run = tmp_path / "project", tmp_path / "elsewhere", tmp_path / "run"
    source = """
        from dataclasses import replace
        from pathlib import Path
        from tests.tasks.odd_tasks import Plain

        class Paid(Plain):
            def __init__(self, context, file="bonus.txt", pay=2, kept=(1, 2), removed=0):
                super().__init__(context)
                assert kept == (1, 2)
                self.pay = pay + float(Path(file).read_text())

            def step(self, action):
                step = super().step(action)
                return replace(step, reward=0 * step.reward + self.pay)
    """
    for folder, bonus in ((project, "1"), (elsewhere, "100")):
        folder.mkdir()
        (folder / "bonus.txt").write_text(bonus)
    (project / "mine.py").write_text(textwrap.dedent(source))
    mpstrain(*training("../run", task="mine:Paid"), cwd=project, program=INSTALLED)
    (project / "mine.py").write_text(textwrap.dedent(source).replace("pay=2", "pay=50").replace("removed", "new"))
    mpstrain("train", "--resume=../run", "algo.max_iterations=99", cwd=elsewhere, program=INSTALLED)
    assert (summary(run)["resumed_from_iteration"], summary(run)["final_mean_reward"]) == (25, 5 * 3)
    for keys, expected in (((), 5 * 3), (("env.pay=4",), 5 * 5)):
        played = mpstrain("play", run, "--json", *keys, cwd=elsewhere, program=INSTALLED)
        assert json.loads(played.stdout)["mean_return"] == expected


def settings_of(*words, **options):
    lines = mpstrain("train", "--dry-run", *words, **options).stdout.splitlines()
    return {setting.strip(): source for setting, _, source in (line.partition("  # ") for line in lines)}


@pytest.mark.slow
def test_a_dry_run_says_where_each_setting_comes_from_and_writes_nothing(tmp_path):
    example = REPOSITORY / "docs/examples/g1-walk.yaml"
    found = settings_of("-f", example, "algo.tau=0.5", "training.log_dir=new", cwd=tmp_path)
    expected = {
        "task=g1_walk_flat": "the resource",
        "algo.tau=0.5": "the command line",
        "algo.replay_buffer_n=512": "the recipe",
        "algorithm=fastsac": "the task's default",
        "env.history=2": "the task's default",
        "training.keep_checkpoints=2": "the default",
    }
    assert {setting: found.get(setting) for setting in expected} == expected
    assert not list(tmp_path.iterdir())
    run = shutil.copytree(STORED, tmp_path / "run")
    found = settings_of("--resume", run)
    assert found["algorithm=fastsac"] == found["algo.num_envs=4"] == found["algo.gamma=0.97"] == layout.CONFIG
    assert "algo.seed was 1" in mpstrain("train", "--dry-run", "--resume", run, "algo.seed=2", code=2).stderr
    assert sorted(path.name for path in run.iterdir()) == sorted(path.name for path in STORED.iterdir())


@pytest.mark.parametrize(
    ("keys", "needs"),
    [
        ({"env.terrain_height": "0.1"}, {"env.terrain": "Rough"}),
        ({"env.randomize.push_speed": "1", "env.randomize.enabled": "no"}, {"env.randomize.enabled": "yes"}),
        ({"env.stiffness": "2"}, {"env.stiff_joints": "calf"}),
        ({"env.stiff_joints": "calf"}, {"env.stiffness": "2"}),
        ({"env.max_contacts": "64"}, {}),
        ({"env.max_constraints": "64"}, {}),
    ],
)
@pytest.mark.parametrize("task", ["go1_walk_flat", "mpstrain.robots:GO1_WALK"])
def test_a_robots_key_that_has_no_effect_is_refused_unless_a_stored_run_has_it(task, keys, needs):
    facts, request = own.describe("mpstrain.robots:GO1_WALK"), Request(task, overrides=keys)
    with pytest.raises(InputError, match=f"{next(iter(keys))} has no effect"):
        resolved(request, None, "mujoco", task=facts)
    working = resolved(request.with_keys(needs), None, "mujoco" if needs else "mjwarp", task=facts)
    stored = replace(
        working, simulator="mujoco", values={**working.values, "env.terrain": "flat", **keys}, given=[*keys]
    )
    assert resolved(request, stored, "mujoco", task=facts).run_id == stored.run_id


def test_the_room_for_contacts_may_change_when_a_run_is_resumed():
    facts = loader.LoadedTask("go1_walk_flat").facts
    first = resolved(Request("go1_walk_flat"), None, "mjwarp", task=facts)
    second = resolved(Request("go1_walk_flat", overrides={"env.max_contacts": 99}), first, "mjwarp", task=facts)
    assert (second.values["env.max_contacts"], second.same_task(first)) == (99, True)


def test_the_atoms_of_a_robots_recipe_grow_with_its_rewards_and_its_horizon():
    key = "algo.algo_params.value_range"
    changes = (
        {},
        {"env.rewards.alive": 1},
        {"env.rewards.alive": 8 + 28.5},
        {"algo.gamma": 0.99},
        {"algo.gamma": 0.99, key: 7},
    )
    assert [walk(keys).values[key] for keys in changes] == pytest.approx([20, 20, 40, 60, 7])


def test_a_term_that_the_user_has_added_since_stays_out_of_a_run_that_holds_no_source():
    facts = own.describe("mpstrain.robots:GO1_WALK")
    old = resolved(Request("a:b"), None, "mujoco", task=facts)
    edited = replace(facts, defaults={**facts.defaults, "env.rewards.mine": 3.0})
    assert resolved(Request("a:b"), old, "mujoco", task=edited).values["env.rewards.mine"] == 0


def test_a_new_run_from_an_old_one_takes_the_defaults_of_an_edited_task():
    facts = replace(own.describe("mpstrain.robots:GO1_WALK"), modules={"a": "1"})
    old = replace(
        resolved(Request("a:b"), None, "mujoco", task=facts), inputs=Inputs(modules={"a": Input(origin="", sha256="1")})
    )
    changed = replace(facts, defaults={**facts.defaults, "env.rewards.alive": 3.0})
    heirs = (
        resolved(Request("a:b"), None, "mujoco", task=replace(changed, modules={"a": sha}), init_from=old)
        for sha in "12"
    )
    assert [heir.values["env.rewards.alive"] for heir in heirs] == [8, 3]
