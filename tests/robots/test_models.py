"""The G1's model is changed here in the ways in which the public files of it differ."""

from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import numpy as np
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.robots import G1
from tests.robots import clip_files, placed

SOURCE = Path(find_spec("mjlab").origin).parent / G1.model_file.in_mjlab


def add(root, where, text):
    root.find(where).append(ElementTree.fromstring(text))


def feet(root):
    return [geom for geom in root.iter("geom") if "_foot" in geom.get("name", "")]


def no_colliders(root):
    for geom in root.iter("geom"):
        geom.attrib.update(contype="0", conaffinity="0")


def pairs(root):
    add(root, "worldbody", "<geom name='ground' type='plane' size='0 0 1'/>")
    listed = (f"<pair geom1='{foot.get('name')}' geom2='ground' friction='0.8 0.8'/>" for foot in feet(root))
    add(root, ".", f"<contact>{''.join(listed)}</contact>")


def priority(level):
    return lambda root: [foot.attrib.update(priority=str(level), friction="0.6") for foot in feet(root)]


def slab(top):
    return lambda root: add(
        root, "worldbody", f"<geom name='floor' type='box' size='3 3 0.1' pos='0 0 {top - 0.1}' friction='0.45'/>"
    )


def height_field(root):
    add(root, "asset", "<hfield name='hill' nrow='2' ncol='2' size='5 5 0.2 0.1' elevation='0 1 0 1'/>")
    add(root, "worldbody", "<geom type='hfield' hfield='hill' pos='0 0 -0.3' friction='0.45'/>")


def obstacle(root):
    add(root, "worldbody", "<geom type='box' pos='1.5 0 0.1' size='0.5 0.75 0.1'/>")


def toe(root):
    add(root, ".//body[@name='left_ankle_roll_link']", "<body name='toe' pos='0.1 0 0'/>")


def finger(root):
    add(root, ".//body[@name='left_wrist_yaw_link']", "<body><joint name='thumb'/><geom size='0.01'/></body>")


def legs_swapped(root):
    pelvis = root.find("worldbody/body")
    pelvis.remove(leg := pelvis.find("body"))
    pelvis.append(leg)


def bolted_down(root):
    pelvis = root.find("worldbody/body")
    pelvis.remove(pelvis.find("freejoint"))


def ball(root):
    add(root, "worldbody", "<body name='ball' pos='1 0 1'><freejoint/><geom size='0.1'/></body>")


def renamed_knee(root):
    root.find(".//joint[@name='left_knee_joint']").set("name", "knee")


def build(folder, *changes, task="g1_walk_flat", worlds=3, **keys):
    root = ElementTree.parse(SOURCE).getroot()
    root.find("compiler").set("meshdir", str(SOURCE.parent / "assets"))
    for change in changes:
        change(root)
    ElementTree.ElementTree(root).write(folder / "g1.xml")
    return placed.build(task, worlds, model_file=str(folder / "g1.xml"), **keys)


def stand(task):
    for _ in range(10):
        step = task.step(torch.zeros(task.num_envs, 29))
    assert not step.terminated.any()
    return task._look(task.simulator.state())


def ground_frictions(task, world):
    """Returns the sliding friction of each contact with the ground in one world, with 0 for none."""
    model, batch = task.robot_model.model, task.simulator._batch
    if task.options.randomize.friction:
        model.geom_friction = batch.expand("geom_friction")[world]
        if model.npair:
            model.pair_friction = batch.expand("pair_friction")[world]
    contacts = placed.plain_data(model, batch.qpos[world]).contact
    on_ground = (model.geom_bodyid[contacts.geom] == 0).any(axis=1)
    return {round(value, 6) for value in (contacts.friction[:, :2] * (contacts.dim[:, None] > 1))[on_ground].flat}


@pytest.mark.parametrize(
    ("changes", "own"),
    [
        ((), 1),
        ((no_colliders, pairs), 0.8),
        ((pairs,), 0.8),
        ((priority(1),), 0.6),
        ((priority(2),), 0.6),
        ((slab(0.2),), 0.45),
    ],
    ids=["plain", "pairs only", "pairs too", "foot priority", "higher foot priority", "slab"],
)
def test_every_foot_contact_has_its_own_friction_times_the_factor_of_its_world(tmp_path, changes, own):
    task = build(tmp_path, *changes, **{"randomize.friction": [0.3, 0.5]})
    stand(task)
    (first,), (second,) = (ground_frictions(task, world) for world in range(2))
    assert first != second
    assert 0.3 * own <= min(first, second) < max(first, second) <= 0.5 * own


@pytest.mark.parametrize(("ground", "top"), [(slab(0.3), 0.3), (slab(0), 0), (height_field, -0.2)])
def test_the_robot_starts_on_a_users_own_ground_which_keeps_its_friction(tmp_path, caplog, ground, top):
    task = build(tmp_path, ground)
    world = stand(task)
    assert ground_frictions(task, 0) == {0.45}
    assert world.base_position[:, 2].tolist() == pytest.approx([top + 0.75] * 3, abs=0.02)
    assert world.foot_height.abs().max() < 0.01
    assert not caplog.messages
    with pytest.raises(InputError, match="brings its own ground"):
        build(tmp_path, ground, terrain="rough")


@pytest.mark.parametrize(("change", "said"), [(obstacle, "fixed geoms that the robot can run into"), (finger, "thumb")])
def test_what_does_not_belong_to_the_task_gets_a_warning_and_the_robot_stands(tmp_path, caplog, change, said):
    assert stand(build(tmp_path, change)).base_height.tolist() == pytest.approx([0.75] * 3, abs=0.02)
    (warning,) = caplog.messages
    assert said in warning


@pytest.mark.parametrize("make", [clip_files.unilab, clip_files.beyondmimic])
def test_a_model_with_more_fixed_bodies_takes_a_clip_that_has_no_names(tmp_path, make):
    file = str(clip_files.save(tmp_path, make()))
    plain, more = (build(tmp_path, *changes, task="g1_motion_tracking", motion_file=file) for changes in ((), (toe,)))
    assert torch.allclose(*(task.step(torch.zeros(3, 29)).observation.critic for task in (plain, more)), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (no_colliders, "left_ankle_roll_link cannot touch the floor"),
        (legs_swapped, "right_hip_pitch_joint where left_hip_pitch_joint belongs"),
        (bolted_down, "no free joint"),
        (ball, "second free joint, in the body ball"),
        (renamed_knee, "lacks the joint left_knee_joint"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_with_its_own_cause(tmp_path, change, said):
    with pytest.raises(InputError, match=said):
        build(tmp_path, change)


def test_a_missing_model_and_an_old_mujoco_are_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"cannot read the model .*absent\.xml"):
        placed.build("g1_walk_flat", model_file=str(tmp_path / "absent.xml"))
    monkeypatch.setattr(mujoco, "__version__", "3.11.0")
    with pytest.raises(InputError, match=r"need MuJoCo 4\.2 or newer, and this is 3\.11\.0"):
        placed.build("go1_walk_flat")


def test_on_rough_terrain_heights_are_above_the_ground_that_mujoco_has():
    task = placed.build("go1_walk_flat", 32, terrain="rough", terrain_height=0.1)
    for _ in range(25):
        task.step(torch.zeros(32, 12))
    world, model = task._look(task.simulator.state()), task.robot_model.model
    data, down, floor = placed.plain_data(model, model.qpos0), np.array([0.0, 0, -1]), model.geom("floor").id
    positions = world.base_position.double().numpy()
    true = [mujoco.mj_rayHfield(model, data, floor, position, down) for position in positions]
    assert world.base_height.tolist() == pytest.approx(true, abs=0.015)
    assert np.ptp(positions[:, 2] - true) > 0.05
    assert np.ptp(positions[:, :2], axis=0).min() > 4
    assert world.foot_height.abs().median() < 0.01


def test_an_episode_is_cut_off_before_the_robot_walks_off_rough_terrain():
    task = placed.build("go1_walk_flat", 2, terrain="rough")
    qpos = task.simulator.state().qpos
    qpos[:, :2] = torch.tensor([[3, -23.9], [3, -24.1]])
    task.simulator.place(torch.ones(2, dtype=torch.bool), qpos, torch.zeros(2, 18))
    assert task.step(torch.zeros(2, 12)).truncated.tolist() == [False, True]
