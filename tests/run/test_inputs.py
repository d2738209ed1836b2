"""A stored run is the one that was trained, whatever is edited, moved or deleted afterwards."""

import inspect
import json
import os
import shutil
import sys
from contextlib import chdir
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.config.request import Request
from mpstrain.config.resolve import resolve
from mpstrain.env import Context
from mpstrain.results.deploy import subject, trials
from mpstrain.results.deploy.simulation import Conditions
from mpstrain.robots import G1
from mpstrain.robots.model_files import pack_model, unpack_model
from mpstrain.run import inputs, layout, records, trust
from mpstrain.run.directory import RunDirectory
from mpstrain.tasks.checks import check_same_robot
from mpstrain.tasks.loader import LoadedTask
from tests.programs import mpstrain, own_process, summary, training
from tests.robots import clip_files
from tests.testbed.cache import REPOSITORY

CONTEXT = Context(num_envs=2, seed=0, device=torch.device("cpu"), simulator="mujoco")
TETRAHEDRON = "v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 2 3 4\nf 1 4 3\n"
LATE = """
def height(world):
    if world.state["age"].any():
        from .late import K
        return K * world.base_height
    return world.base_height
"""
TERM = """
import parts.terms
from mpstrain.robots import Reward
task = task.with_terms(Reward("mine", parts.terms.height, 1))
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))


def edit(file, old, new):
    assert old in file.read_text()
    write(file.parent, {file.name: file.read_text().replace(old, new)})


@pytest.fixture
def project(tmp_path, monkeypatch):
    """It has the manual's beetle, with an included file, a mesh, and a term in a package that imports late."""
    folder = shutil.copytree(REPOSITORY / "docs/examples/robots", tmp_path / "project")
    edit(folder / "beetle.xml", "<worldbody>", '<include file="more/load.xml"/><worldbody>')
    edit(folder / "beetle.xml", "<freejoint/>", '<freejoint/><geom type="mesh" mesh="load" mass="0.5"/>')
    files = {
        "more/load.xml": '<mujoco><asset><mesh name="load" file="meshes/load.obj"/></asset></mujoco>',
        "meshes/load.obj": TETRAHEDRON,
        "beetle.py": (folder / "beetle.py").read_text() + TERM,
        "parts/terms.py": LATE,
        "parts/late.py": "K = 2\n",
    }
    write(folder, files)
    monkeypatch.chdir(folder)
    return folder


def behaviour(environment):
    environment.reset(torch.ones(2, dtype=torch.bool))
    steps = [environment.step(torch.full((2, environment.spec.action_dim), 0.1)) for _ in range(3)]
    return steps[-1].reward.tolist(), steps[-1].observation.actor.tolist()


def begin(run, task, keys=None):
    """Does what a trainer does before its first iteration. Returns how the task behaves."""
    with own_process():
        files = inputs.for_training(task, run, None, None)
        loaded, request = LoadedTask(task, files), Request(task, overrides=keys or {})
        config = resolve(request, None, loaded.facts, simulator="mujoco", device="cpu", started_in=files.started_in)
        environment = loaded.build(config.env, CONTEXT)
        recorded, copies = loaded.inputs(config.env)
        directory = RunDirectory(run)
        directory.record(replace(config, inputs=recorded), copies)
        directory.close()
        trust.add(task, files.started_in, recorded)
        (run / "checkpoints/iteration-000000001").mkdir(parents=True)
        return behaviour(environment)


def again(run, keys=None, *, is_named=False, resumes=False):
    config, keys = records.read_config(run), keys or {}
    with own_process():
        if resumes:
            files = inputs.for_training(config.task, run, config, None)
        else:
            files = inputs.for_playing(config, run, keys, is_named=is_named)
        loaded = LoadedTask(config.task, files)
        values = {key: config.env[key] for key in loaded.facts.defaults} | keys
        environment = loaded.build(values, CONTEXT)
        assert loaded.inputs(values)[0] == config.inputs or keys or is_named
        return behaviour(environment)


EDITS = {
    "a gain": ("beetle.py", "kp=12", "kp=40"),
    "a mass": ("beetle.xml", 'mass="0.5"', 'mass="5"'),
    "an included file": ("more/load.xml", 'name="load"', 'name="load" scale="3 3 3"'),
    "a mesh": ("meshes/load.obj", ".1", ".3"),
    "a term": ("parts/terms.py", "return K *", "return -K *"),
    "a module that is imported late": ("parts/late.py", "2", "7"),
}


@pytest.mark.parametrize("what", EDITS)
def test_an_edit_reaches_a_stored_run_only_if_the_user_names_the_task(project, tmp_path, caplog, what):
    trained, (name, old, new) = begin(tmp_path / "run", "beetle:task"), EDITS[what]
    edit(project / name, old, new)
    with chdir(tmp_path):
        assert again(tmp_path / "run", resumes=True) == again(tmp_path / "run") == trained
        assert again(tmp_path / "run", is_named=True) != trained
    assert (f"its own copy of {project / name}" in caplog.text) == name.endswith(".py")


@pytest.mark.parametrize("what", EDITS)
def test_a_run_that_has_lost_its_copies_takes_only_the_same_files(project, tmp_path, what):
    trained, (name, old, new) = begin(tmp_path / "run", "beetle:task"), EDITS[what]
    shutil.rmtree(tmp_path / "run" / layout.INPUTS)
    assert again(tmp_path / "run") == trained
    edit(project / name, old, new)
    with pytest.raises(InputError, match=f"{name if name.endswith('.py') else 'beetle.xml'} has changed.*init_from"):
        again(tmp_path / "run")


def test_an_own_robot_plays_with_its_project_gone_and_a_traceback_shows_the_stored_text(project, tmp_path):
    trained = begin(tmp_path / "run", "beetle:task")
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    os.chdir(tmp_path)
    shutil.rmtree(project)
    assert again(run) == again(run, resumes=True) == trained
    with own_process():
        LoadedTask("beetle:task", inputs.for_playing(records.read_config(run), run, (), is_named=False))
        assert "K * world.base_height" in inspect.getsource(sys.modules["parts.terms"].height)


def test_a_run_keeps_its_clips_and_a_key_that_names_a_file_again_takes_it_as_it_is_now(project, tmp_path):
    (project / "clips").mkdir()
    clip_files.save(project / "clips", clip_files.unilab(), "b")
    trained = begin(tmp_path / "run", "g1_motion_tracking", {"env.motion_file": "clips"})
    clip_files.save(project / "clips", clip_files.unilab(30) | {"fps": 20}, "a")
    assert again(tmp_path / "run", resumes=True) == trained
    assert again(tmp_path / "run", {"env.motion_file": "clips"}) != trained
    shutil.rmtree(project / "clips")
    assert again(tmp_path / "run", {"env.episode_seconds": 9}) == trained


READER = """
import json, pathlib
import mujoco
from mpstrain.tasks.pendulum import Pendulum

def task(context, scene="beetle.xml"):
    goals = [json.loads(path.read_text()) for path in pathlib.Path("goals").iterdir()]
    mujoco.MjModel.from_xml_path(scene)
    pathlib.Path("own.json").write_text(str(id(goals)))
    pathlib.Path("own.json").read_text()
    return Pendulum(context)
"""


@pytest.mark.parametrize(
    ("name", "said"),
    [("goals/a.json", "has changed"), ("goals/b.json", "has been added"), ("more/load.xml", "has changed")],
)
def test_data_that_a_task_reads_is_not_copied_and_must_stay_the_same(project, tmp_path, name, said):
    write(project, {"reader.py": READER, "goals/a.json": "[1]", "notes.txt": "unread"})
    trained = begin(tmp_path / "run", "reader:task")
    assert [path.name for path in (tmp_path / "run" / layout.INPUTS).rglob("*.*")] == ["reader.py"]
    write(project, {"notes.txt": "edited"})
    assert again(tmp_path / "run", resumes=True) == trained
    write(project, {name: "[2]"})
    with pytest.raises(InputError, match=f"{name} {said}.*training.init_from"):
        again(tmp_path / "run", resumes=True)


def test_a_gain_that_no_file_shows_is_compared_too(project):
    with own_process():
        environment = LoadedTask("beetle:task").build({}, CONTEXT)
    check_same_robot(environment.spec, environment)
    with pytest.raises(InputError, match=r"the robot's kp was \[1\] and is now \[12"):
        check_same_robot(replace(environment.spec, deployment={"kp": [1]}), environment)


def as_bytes(spec):
    model = spec.compile()
    return [
        np.asarray(getattr(model, name)).tobytes() for name in ("body_mass", "body_inertia", "mesh_vert", "geom_pos")
    ]


@pytest.mark.parametrize("mesh", ["meshes/load.obj", "../shared/load.obj", "ABSOLUTE/shared/load.obj"])
def test_an_archive_gives_the_very_model_once_its_files_are_gone(project, tmp_path, mesh):
    write(tmp_path, {"shared/load.obj": TETRAHEDRON.replace(".1", ".123456789")})
    edit(project / "more/load.xml", "meshes/load.obj", mesh.replace("ABSOLUTE", str(tmp_path)))
    expected, packed = as_bytes(mujoco.MjSpec.from_file("beetle.xml")), pack_model("beetle.xml")
    if mesh.startswith("meshes"):
        assert pack_model(shutil.copytree(project, tmp_path / "copy") / "beetle.xml") == packed
    for file in [*tmp_path.rglob("*.obj"), *tmp_path.rglob("*.xml")]:
        file.unlink()
    assert as_bytes(unpack_model(packed)) == expected
    (tmp_path / "robot.zip").write_bytes(packed)
    assert as_bytes(unpack_model(pack_model(tmp_path / "robot.zip"))) == expected


@pytest.mark.slow
def test_an_edited_robot_resumes_exports_and_is_judged_as_it_was_trained(project, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    keys = {"algo.algo_params.final_rate_share": 1, "training.export_onnx": None}
    mpstrain(*training(whole, keys, "beetle:task", "fastsac"))
    mpstrain(
        *training(cut, keys | {"algo.max_iterations": 12, "training.export_onnx": False}, "beetle:task", "fastsac")
    )
    tried = trials.try_commands(subject.of_export(whole / "policy.onnx"), [(0.3, 0, 0)], 0.1, Conditions(delay_ms=0))
    for name, old, new in EDITS.values():
        edit(project / name, old, new)
    mpstrain("train", "--resume", cut, "algo.max_iterations=25", "training.export_onnx=true", cwd=tmp_path)
    assert (cut / "policy.json").read_text() == (whole / "policy.json").read_text()
    (judged,) = json.loads(
        mpstrain("sim2sim", cut, "--command=0.3,0,0", "--seconds=0.1", "--delay-ms=0", "--json").stdout
    )
    assert judged == tried[0]._asdict()
    with pytest.raises(InputError, match=r"beetle\.xml has changed.*--model"):
        subject.of_export(cut / "policy.onnx")


@pytest.mark.slow
def test_a_built_in_tasks_run_needs_nothing_else_on_another_machine(project, tmp_path):
    (project / "g1.zip").write_bytes(pack_model(G1.model_file))
    keys = {"env.model_file": "g1.zip", "env.motion_file": clip_files.save(project, clip_files.unilab()).name}
    mpstrain(*training("run", keys | {"algo.save_interval": 10}, "g1_motion_tracking", "fastsac"))
    run, elsewhere = (
        shutil.move(project / "run", tmp_path / "moved"),
        {"cwd": tmp_path, "env": {"XDG_STATE_HOME": tmp_path}},
    )
    shutil.rmtree(project)
    mpstrain("play", run, "--episodes=1", **elsewhere)
    mpstrain("train", "--resume", run, "algo.max_iterations=27", "training.export_onnx=true", **elsewhere)
    assert (summary(run)["resumed_from_iteration"], (run / layout.ONNX).exists()) == (25, True)
    assert [path.name for path in run.rglob("*") if path.stat().st_size > 10**7] == ["robot.zip"]
