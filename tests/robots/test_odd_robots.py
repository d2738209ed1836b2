"""Each oddity here is one that public models of robots have."""

import itertools
import json
import struct
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.results.deploy.gait import GaitRecorder
from mpstrain.results.deploy.scene import load_scene
from mpstrain.results.deploy.simulation import Conditions, Simulation
from mpstrain.robots import velocity_task
from mpstrain.robots.task import fitted_defaults
from tests.robots import placed
from tests.robots.made_up import (
    HEIGHT,
    JOINTS,
    LEGS,
    MASS,
    MOTOR,
    POSE,
    add,
    after,
    body,
    build,
    described,
    give,
    robot,
)

FACING_Y = give(".//frame", euler="0 0 1.5707963")
LYING = give(".//frame", euler="1.5707963 0 0"), give(body("torso"), euler="-1.5707963 0 0")
ANKLES = add(body("LEG_paw"), '<joint name="LEG_ankle" armature="0.01"/>')
GEARS = add(".", '<equality><joint joint1="LEG_ankle" joint2="LEG_knee" polycoef="0 -1 0 0 0"/></equality>')
BELTS = (
    add(
        ".",
        '<tendon><fixed name="LEG"><joint joint="LEG_ankle" coef="1"/>'
        '<joint joint="LEG_knee" coef="1"/></fixed></tendon>',
    ),
    add(".", '<equality><tendon tendon1="LEG"/></equality>'),
)
ARM = add(
    ".//frame",
    '<body name="arm" pos="0 0 0.08" euler="0 0.2 0"><joint name="elbow"/><geom fromto="0 0 0 0.3 0 0"/></body>',
)
LIMITED = give(".//joint[@name='LEG_ankle']", range="-1 1")
WHEELS = add(body("LEG_paw"), '<joint name="LEG_wheel"/>')
OTHER_BITS = give("default/geom", contype="4", conaffinity="4")
UNNAMED = {"motors": {".": MOTOR}, "mirror": None}


def anonymous(root):
    for joint in root.iter("joint"):
        if "name" in joint.attrib:
            joint.set("name", joint.get("name").replace("left", "1").replace("right", "2"))


def swapped_sides(root):
    give(".//frame", euler="0 0 3.1415927")(root)


REFUSED = {
    r'fore_left_splay and its like are not on its left.*`forward`, perhaps to "y"': ((FACING_Y,), {"mirror": None}),
    r'`forward`, perhaps to "-x"': ((swapped_sides,), {}),
    r'do not stand evenly.*perhaps to "y"': ((FACING_Y, anonymous), {"mirror": None}),
    "cannot face along 'z'": ((), {"forward": "z"}),
    "cannot face along 'north'": ((), {"forward": "north"}),
    "does not mirror": ((FACING_Y,), {"forward": "x"}),
    r"the foot fore_\w+_paw does not mirror fore_": ((give(body("fore_left_paw"), pos="0 0 -0.21"),), {}),
    r"the foot hind_\w+ does not mirror itself": ((), {"mirror": ("fore_left", "fore_right")}),
    r"the joint fore_\w+_ankle does not mirror fore_": (
        (ANKLES, LIMITED, give(".//joint[@name='fore_left_ankle']", damping="3")),
        {},
    ),
    "fore_left_knee does not mirror fore_right_knee in its motor": (
        (),
        {"motors": {"fore_left_knee": replace(MOTOR, torque=24), ".": MOTOR}},
    ),
    "in its motor or its range": ((give(".//joint[@name='fore_left_splay']", range="-0.35 0.8"),), {}),
    "fore_left_knee would stand at -2.5, outside its range of -2.2": ((), {"standing_pose": {"knee": -2.5}}),
    "'knees' in the robot's `standing_pose` finds none": ((), {"standing_pose": {"knees": -1}}),
    "'knee' in the robot's `motors` finds only joints that an earlier": ((), {"motors": {".": MOTOR, "knee": MOTOR}}),
    "'toe' in the robot's `passive_joints`": ((), {"passive_joints": ["toe"]}),
    "is no regular expression": ((), {"motors": {"(": MOTOR}}),
    "fore_left_splay has kp=-50": ((), {"motors": {".": replace(MOTOR, kp=-50)}}),
    "has kv=nan": ((), {"motors": {".": replace(MOTOR, kv=float("nan"))}}),
    "has no body claw": ((), {"hands": ["claw"]}),
    "needs a list of `feet`": ((), {"feet": "fore_left_paw"}),
    "fore_left_wheel is a wheel": ((WHEELS,), {}),
    "fore_left_ankle and fore_left_knee are geared": ((ANKLES, GEARS), {}),
    r"body hind_\w+_paw touches the ground in the standing pose, and is no foot": (
        (give(body("hind_left_paw") + "/geom", size="0.021"),),
        {"feet": ["fore_left_paw", "fore_right_paw", "hind_right_paw"], "mirror": None},
    ),
    "the foot arm hangs": ((ARM,), {"feet": [*(f"{leg}_paw" for leg in LEGS), "arm"], "mirror": None}),
    "fore_left_shin and fore_left_paw are one part": (
        (),
        {"feet": ["fore_left_shin", "fore_left_paw"], "mirror": None},
    ),
    "`standing_height` puts its soles": ((), {"standing_height": 0.9}),
    r"needs all of its 0.5 N m to hold 9.6 kg": ((), {"motors": {".": replace(MOTOR, torque=0.5)}}),
    r"cannot stand: it sinks .* joint \w+ gives way": ((), {"motors": {".": replace(MOTOR, kp=2)}}),
    r"the joint \w+ shakes": ((), {"motors": {".": replace(MOTOR, kp=9000, kv=0, armature=0, torque=900)}}),
    r"bodies \w+ and \w+ overlap by": ((), {"standing_pose": POSE | {"left_splay": -0.43, "right_splay": 0.43}}),
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_robot_that_cannot_be_right_is_refused_with_its_part(tmp_path, said):
    changes, fields = REFUSED[said]
    with pytest.raises(InputError, match=said):
        build(robot(tmp_path, *changes, **fields))


SAME_ROBOT = {
    "facing y": ((FACING_Y,), {"forward": "y"}),
    "facing backwards": ((swapped_sides,), {"forward": (-2, 0, 0)}),
    "y up": (LYING, {}),
    "the origin at the soles": ((give(".//frame", pos="0 0 0.3"),), {}),
    "the origin under the floor, and far off": ((give(".//frame", pos="2 -1 0.9"),), {}),
    "an origin and a heading": ((give(".//frame", pos="2 -1 0.9", euler="0 0 -1.5707963"),), {"forward": "-y"}),
    "shins for feet": ((), {"feet": [f"{leg}_shin" for leg in LEGS]}),
    "other collision bits": ((OTHER_BITS,), {}),
    "a cap on torque": ((give("default/joint", actuatorfrcrange="-1 1"),), {}),
    "defaults for actuators": ((add("default", '<general gear="9" ctrlrange="-0.1 0.1"/>'),), {}),
    "a slab in a body": (
        (add("worldbody", '<body><body pos="0 0 -1"><geom type="box" size="5 5 1"/></body></body>'),),
        {},
    ),
    "a keyframe with controls": (
        (
            add(".", '<actuator><motor joint="fore_left_hip"/></actuator>'),
            add(".", '<keyframe><key ctrl="1"/></keyframe>'),
        ),
        {},
    ),
    ".mjcf": ((), {"file": "robot.mjcf"}),
    ".XML": ((), {"file": "robot.XML"}),
}
ACTION = torch.linspace(-0.05, 0.05, 12)


def outcome(made):
    after(made, 10, ACTION)
    step = made.step(ACTION.expand(2, 12))
    return torch.cat((step.observation.critic, step.reward[:, None]), dim=1)


@pytest.mark.parametrize("oddity", SAME_ROBOT)
def test_another_way_to_write_a_robot_gives_the_same_task(tmp_path, oddity):
    changes, fields = SAME_ROBOT[oddity]
    plain, odd = outcome(build(robot(tmp_path))), outcome(build(robot(tmp_path, *changes, **fields)))
    # The integrator's error grows with the distance of the origin.
    tolerance = 0.06 if "origin" in oddity else 0.005
    assert odd[:, : plain.shape[1] - 1].numpy() == pytest.approx(plain[:, :-1].numpy(), abs=tolerance)
    assert odd[:, -1].numpy() == pytest.approx(plain[:, -1].numpy(), abs=tolerance / 10)


class Still:
    """Stands in for a policy: it holds the standing pose."""

    def __init__(self, facts):
        self.kp, self.kv, self.start_pose = (np.array(facts[name]) for name in ("kp", "kv", "standing_pose"))

    def step(self, *sensed):
        return self.start_pose


def stood_in_sim2sim(made):
    facts = json.loads(json.dumps(made.spec.deployment))
    model = load_scene(facts).compile()
    simulation = Simulation(Still(facts), facts, model, Conditions(delay_ms=0))
    next(itertools.islice(simulation.steps(), 300, None))
    data, recorder = simulation.data, GaitRecorder(model, facts)
    for _ in range(4):
        recorder.add(data, np.zeros(12))
    assert not simulation.has_fallen()
    assert (recorder.gait().stepping, recorder.gait().stray_contact) == (0, 0)
    return model, data


@pytest.mark.parametrize("oddity", SAME_ROBOT)
def test_it_also_stands_in_sim2sim(tmp_path, oddity):
    changes, fields = SAME_ROBOT[oddity]
    _, data = stood_in_sim2sim(build(robot(tmp_path, *changes, **fields)))
    assert data.subtree_com[data.model.jnt_bodyid[0], 2] == pytest.approx(0.27, abs=0.02)


@pytest.mark.parametrize("ties", [(GEARS,), BELTS], ids=["gears", "belts"])
@pytest.mark.parametrize("fields", [{"joints": JOINTS}, {"motors": {"splay|hip|knee": MOTOR}}], ids=["listed", "found"])
def test_a_joint_that_is_tied_to_a_motor_follows_it_in_training_and_in_sim2sim(tmp_path, ties, fields):
    made = build(robot(tmp_path, ANKLES, *ties, **fields))
    assert made.simulator.state().qpos[0, 10].item() == pytest.approx(1.2, abs=0.01)
    world = after(made, 25, torch.tensor([0, 0, 0.3] * 4))
    knee, ankle = made.simulator.state().qpos[0, 9:11].tolist()
    assert (ankle, world.joint_position[0, 2].item()) == pytest.approx((-knee, knee), abs=0.02)
    assert knee > -1.05
    _, data = stood_in_sim2sim(made)
    assert data.joint("hind_left_ankle").qpos == pytest.approx(-data.joint("hind_left_knee").qpos, abs=0.02)


def test_a_loop_a_spring_and_a_named_joint_stay_free_and_geared_fingers_are_welded(tmp_path):
    rod = '<body name="rod" pos="0.25 0.12 0"><joint name="rod"/><geom fromto="0 0 0 0 0 -0.05"/></body>'
    parts = "".join(
        f'<body pos="0 0 0.1"><joint name="{name}" {more}/><geom type="sphere" size="0.05"/></body>'
        for name, more in (("tail", 'stiffness="1"'), ("bell", ""), ("thumb", ""), ("finger", ""))
    )
    ties = '<equality><connect body1="rod" body2="fore_left_thigh" anchor="-0.05 0 0" solref="1 1"/>'
    ties += '<joint joint1="thumb" joint2="finger"/></equality>'
    changes = add(".//frame", rod), add(".//frame", f"<frame>{parts}</frame>"), add(".", ties)
    facts = build(robot(tmp_path, *changes, joints=JOINTS, passive_joints=["bell"], mirror=None)).spec.deployment
    assert (list(facts["passive_joints"]), list(facts["welded_joints"])) == (
        ["rod", "tail", "bell"],
        ["thumb", "finger"],
    )


@pytest.mark.parametrize("source", ["standing_pose", "keyframe"])
def test_a_joint_with_no_motor_is_welded_in_its_pose(tmp_path, source):
    key = add(
        ".", f'<keyframe><key qpos="0 0 1 1 0 0 0 {"0 " * 12} {-1.7708 if source == "keyframe" else 0}"/></keyframe>'
    )
    pose = POSE | ({"elbow": -1.7708} if source == "standing_pose" else {})
    made = build(robot(tmp_path, ARM, key, joints=JOINTS, standing_pose=pose))
    for data in (made.robot_model.standing(), stood_in_sim2sim(made)[1]):
        assert data.body("arm").xipos - data.body("arm").xpos == pytest.approx([0, 0, 0.15], abs=0.005)


def test_a_joint_that_shares_its_body_with_a_welded_one_keeps_its_axis(tmp_path):
    free = build(robot(tmp_path, standing_pose=POSE)).robot_model.standing()
    stiff = build(robot(tmp_path, joints=[name for name in JOINTS if "hip" not in name])).robot_model.standing()
    assert stiff.joint("fore_left_splay").xaxis == pytest.approx([1, 0, 0])
    assert stiff.body("fore_left_paw").xpos == pytest.approx(free.body("fore_left_paw").xpos)


@pytest.mark.parametrize(("damping", "expected"), [(None, 3), (0.2, 0.2)])
def test_a_joints_losses_are_exported_as_they_are_simulated(tmp_path, damping, expected):
    lossy = give("default/joint", damping="3", frictionloss="0.1")
    made = build(robot(tmp_path, lossy, motors={".": replace(MOTOR, damping=damping)}))
    assert (made.spec.deployment["joint_damping"], made.spec.deployment["joint_friction"]) == (
        [expected] * 12,
        [0.1] * 12,
    )
    for model in (made.robot_model.model, stood_in_sim2sim(made)[0]):
        assert model.dof_damping[6:].tolist() == [expected] * 12


def test_feet_with_a_priority_keep_their_friction(tmp_path):
    made = build(robot(tmp_path, give(body("LEG_paw") + "/geom", priority="1", friction="0.3")))
    after(made)
    for data in (placed.plain_data(made.robot_model.model, made.simulator._batch.qpos[0]), stood_in_sim2sim(made)[1]):
        assert (data.contact.friction[:, 0].tolist(), data.contact.dim.tolist()) == ([0.3] * 4, [3] * 4)


def test_a_trunk_with_other_collision_bits_than_the_feet_meets_the_floor(tmp_path):
    made = build(robot(tmp_path, OTHER_BITS, give(body("LEG_paw") + "/geom", contype="1")))
    upside_down = torch.tensor([[0, 0, 0.06, 0, 1, 0, 0, *made.robot_model.standing_pose]] * 2)
    made.simulator.place(torch.ones(2, dtype=torch.bool), upside_down, torch.zeros(2, 18))
    *_, step = (made.step(torch.zeros(2, 12)) for _ in range(20))
    assert made.simulator.state().qpos[:, 2].tolist() == pytest.approx([0.05] * 2, abs=0.005)
    assert step.metrics["task/stray_contact"].tolist() == [1, 1]


def test_a_head_that_rests_on_the_floor_costs_and_is_measured(tmp_path):
    made = build(robot(tmp_path, add(".//frame", '<geom type="sphere" pos="0.5 0 -0.15" size="0.08" mass="8"/>')))
    *_, step = (made.step(torch.zeros(2, 12)) for _ in range(60))
    assert step.metrics["task/stray_contact"].tolist() == [1, 1]
    # Its weight is -8, and penalties start at half.
    assert step.metrics["reward/stray_contact"].tolist() == pytest.approx([-4 * 0.02] * 2)


def test_parts_that_always_overlap_do_not_collide(tmp_path):
    made = build(
        robot(tmp_path, add(".//frame", '<geom type="box" pos="0 0 -0.15" size="0.35 0.2 0.04" mass="0.01"/>'))
    )
    assert len(made.spec.deployment["excluded_pairs"]) == 4
    assert after(made).joint_offset.abs().max() < 0.1
    stood_in_sim2sim(made)


def test_an_unchecked_robot_is_read_as_a_stored_run_had_it(tmp_path):
    changes = ANKLES, GEARS, give("default/joint", actuatorfrcrange="-9 9")
    stored = placed.stored_keys("own:task", {"env.penalty_scale": [1, 1]})
    made = build(
        robot(tmp_path, *changes, joints=JOINTS, standing_pose=POSE | {"typo": 1}, passive_joints=["ankle"]),
        check_robot=stored["env.check_robot"],
    )
    assert (made.robot_model.model.nq, made.robot_model.model.jnt_actfrclimited[1]) == (19, True)


def urdf(mesh="", root=""):
    def link(name, mass, shape, z=0):
        inertia = " ".join(f'i{axes}="0.002"' for axes in ("xx", "yy", "zz", "xy", "xz", "yz"))
        visual = '<visual name="skin"><geometry><mesh filename="package://kit/absent.dae"/></geometry></visual>'
        return f"""<link name="{name}"><inertial><origin xyz="0 0 {z}"/><mass value="{mass}"/>
          <inertia {inertia}/></inertial>{visual}
          <collision name="shape"><geometry>{shape}</geometry></collision></link>"""

    def joint(name, parent, child, xyz, axis="0 1 0", kind="revolute"):
        return f"""<joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{child}"/>
          <origin xyz="{xyz}"/><axis xyz="{axis}"/><limit lower="-2" upper="2" effort="1"/></joint>"""

    ball = '<sphere radius="0.02"/>'
    text = root + link("torso", 6, f'<mesh filename="{mesh}"/>' if mesh else '<box size="0.3 0.1 0.1"/>')
    for leg, (x, y) in LEGS.items():
        text += joint(f"{leg}_splay", "torso", f"{leg}_hip", f"{x} {y} 0", "1 0 0") + link(f"{leg}_hip", 0.1, ball)
        text += joint(f"{leg}_hip", f"{leg}_hip", f"{leg}_thigh", "0 0 0") + link(f"{leg}_thigh", 0.5, ball, -0.09)
        text += joint(f"{leg}_knee", f"{leg}_thigh", f"{leg}_shin", "0 0 -0.18") + link(
            f"{leg}_shin", 0.25, ball, -0.08
        )
        text += joint(f"{leg}_fix", f"{leg}_shin", f"{leg}_paw", "0 0 -0.18", kind="fixed") + link(
            f"{leg}_paw", 0.05, ball
        )
    return f'<robot name="made_up">{text}</robot>'


BOLTED = '<link name="world"/><joint name="bolt" type="fixed"><parent link="world"/><child link="torso"/></joint>'


@pytest.mark.parametrize(
    "made_of",
    [{}, {"root": BOLTED}, {"mesh": "package://kit/meshes/torso.dae"}, {"mesh": "../meshes/torso.STL"}],
    ids=str,
)
def test_a_urdf_stands_as_its_maker_wrote_it(tmp_path, made_of):
    corners = 0.05 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    faces = [
        struct.pack("<12fH", 0, 0, 0, *corners[list(face)].flat, 0)
        for face in ((0, 1, 2), (0, 3, 1), (0, 2, 3), (1, 3, 2))
    ]
    for name, data in (
        ("meshes/torso.STL", bytes(80) + struct.pack("<I", 4) + b"".join(faces)),
        ("urdf/a.URDF", urdf(**made_of).encode()),
    ):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(data)
    made = build(described(tmp_path / "urdf/a.URDF"))
    world = after(made)
    assert (world.foot_contacts.tolist(), world.other_contacts.tolist()) == ([[1] * 4] * 2, [0, 0])
    assert world.base_height.tolist() == pytest.approx([HEIGHT] * 2, abs=0.02)
    assert mujoco.mj_getTotalmass(stood_in_sim2sim(made)[0]) == pytest.approx(MASS)


def test_a_urdf_whose_collision_mesh_is_missing_is_refused(tmp_path):
    (tmp_path / "a.urdf").write_text(urdf(mesh="package://kit/torso.dae"))
    with pytest.raises(InputError, match=r"the link torso .* collides as package://kit/torso\.dae"):
        build(described(tmp_path / "a.urdf"))


def test_a_robot_of_four_times_the_size_gets_steps_four_times_as_high_at_half_the_rate(tmp_path):
    small, large = (fitted_defaults(velocity_task(robot(tmp_path, size=size)), None) for size in (0.5, 2))
    ratios = {key: np.ravel(large[key])[-1] / np.ravel(small[key])[-1] for key in small if small[key]}
    assert [
        ratios[f"env.{key}"]
        for key in ("terms.foot_height.swing_height", "terms.fallen.height", "commands.vx", "gait.hz")
    ] == pytest.approx([4, 4, 1.36, 0.5], rel=0.02)
    assert large["env.stair_height"] == 0.12 > small["env.stair_height"]


def test_a_key_that_is_set_is_not_scaled_and_an_arm_is_held(tmp_path):
    task = velocity_task(robot(tmp_path, ARM, size=1.2)).with_keys({"env.gait.hz": 3})
    made = build(task, commands={"vy": [0, 0.1]})
    assert (made.options.gait.hz, made.options.commands.vy, made.options.commands.vx) == (3, (0, 0.1), (-0.6, 1))
    assert made.spec.action_high == [0.5] * 12 + [0]
