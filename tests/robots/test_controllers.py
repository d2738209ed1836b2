"""The folders for Unitree's runner and for holosoma, run by controllers of our own that read only the folder."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import yaml

from mpstrain.api.errors import InputError
from mpstrain.env import Context
from mpstrain.results import report
from mpstrain.results.deploy import folders, robustness, subject, trials, unitree
from mpstrain.results.deploy.simulation import Conditions, Simulation
from mpstrain.results.evaluate import LoadedPolicy
from mpstrain.robots import GO2_WALK, Observed
from mpstrain.run import snapshot
from tests.programs import mpstrain, training
from tests.robots import placed
from tests.testbed.cache import REPOSITORY

pytestmark = pytest.mark.xdist_group("controllers")

_STILL = {"env.randomize.action_delay": 0, "env.history": 3, "env.action_scale": 0.6}
RUNS = {
    "go2": ("go2_walk_flat", _STILL | {"env.observations.gait_phase_left_right": 0.5}),
    "g1": ("g1_walk_flat", _STILL),
    "tracking": ("g1_motion_tracking", _STILL | {"env.observations.joint_velocity": 0.1}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("controllers")
    for name, (task, keys) in RUNS.items():
        mpstrain(*training(root / name, keys, task, "sac"))
        folders.export_for("unitree", snapshot.find(root / name), root / f"{name}-unitree")
    mpstrain("export", root / "g1", "--for=holosoma", "-o", root / "g1-holosoma")
    return root


def opened(path):
    with subject.opened(path) as found:
        return found, found.new_client(found.clips[0] if found.clips else None)


def assert_acts_as_in_its_task(run, name, client, command, trained_command=None):
    task, stored = placed.build(RUNS[name][0], **RUNS[name][1]), snapshot.find(run)
    act, task._observations._noise = LoadedPolicy(stored.policy(), stored.header.spec), None
    if name == "tracking":
        task.begin_evaluation()
        task.reset(torch.tensor([True]))
    else:
        phase = 2 * np.array(task.spec.deployment["gait_offsets"]) - 1
        placed.set_state(task, command=command if trained_command is None else trained_command, phase=phase)
    observation = task._observations.observe(task._look(task.simulator.state()), torch.tensor([True]))
    # The ninth step is the last before a phase lands on the point where it wraps.
    for _ in range(9):
        qpos, qvel = (field[0].double().numpy() for field in task.simulator.state()[:2])
        targets = client.step(np.array(command, float), qvel[3:6], qpos[3:7], qpos[7:], qvel[6:])
        observation = task.step(act(observation.actor)).observation
        assert targets == pytest.approx(task.simulator._batch.ctrl[0], abs=1e-4)
    assert [client.kp.tolist(), client.kv.tolist()] == [task.spec.deployment[gain] for gain in ("kp", "kv")]


@pytest.mark.parametrize("folder", ["go2-unitree", "g1-unitree", "g1-holosoma"])
@pytest.mark.parametrize(
    ("command", "as_trained"),
    [((0.5, -0.2, 0.3), None), ((0.04, -0.05, 0.06), (0, 0, 0)), ((-1, 0.9, 0), (-0.6, 0.4, 0))],
    ids=["walking", "a joystick at rest", "beyond the trained range"],
)
def test_a_folder_gives_the_targets_of_the_policy_in_its_task(runs, folder, command, as_trained):
    name = folder.split("-")[0]
    assert_acts_as_in_its_task(runs / name, name, opened(runs / folder)[1], command, as_trained)


@pytest.mark.parametrize("path", ["tracking", "tracking-unitree"])
def test_a_tracking_policy_gives_the_targets_of_its_task(runs, path):
    with subject.opened(runs / path) as found:
        assert_acts_as_in_its_task(runs / "tracking", "tracking", found.new_client(found.clips[0]), (0, 0, 0))


def test_the_go2s_folder_has_the_sdks_order_and_one_fixed_batch(runs):
    model = onnx.load(runs / "go2-unitree/exported/policy.onnx")
    ports = {port.name: [d.dim_value for d in port.type.tensor_type.shape.dim] for port in model.graph.input}
    assert (ports, model.graph.output[0].name, model.ir_version) == ({"obs": [1, 3 * 47]}, "actions", 8)
    found, client = opened(runs / "go2-unitree")
    parameters = yaml.safe_load((runs / "go2-unitree/params/deploy.yaml").read_text())
    assert [found.facts["motors"][motor] for motor in parameters["joint_ids_map"]][::3] == [
        f"{leg}_hip_joint" for leg in ("FR", "FL", "RR", "RL")
    ]
    assert client.start_pose.tolist() == [0, 0.8, -1.5] * 4


def test_a_robot_may_have_its_motors_in_any_order_and_lack_one(runs, tmp_path):
    names = [*reversed(opened(runs / "go2-unitree")[0].facts["joint_names"])]
    mpstrain(
        "export", runs / "go2", "--for=unitree", "-o", tmp_path, "--motors", ",".join([*names[:4], "", *names[4:]])
    )
    parameters = yaml.safe_load((tmp_path / "params/deploy.yaml").read_text())
    assert parameters["joint_ids_map"] == [0, 1, 2, 3, *range(5, 13)]
    assert parameters["stiffness"][:6] == [40, 20, 20, 40, 0, 20]
    assert_acts_as_in_its_task(runs / "go2", "go2", opened(tmp_path)[1], (0.5, 0, 0))


def test_both_files_of_a_clip_hold_the_same_motion(runs):
    table = np.loadtxt(runs / "tracking-unitree/params/clip-1.csv", delimiter=",")
    arrays = np.load(runs / "tracking-unitree/params/clip-1.npz")
    assert {array.dtype.name for array in arrays.values()} == {"float32"}
    expected = np.hstack((arrays["body_pos_w"][:, 0], arrays["body_quat_w"][:, 0, [1, 2, 3, 0]], arrays["joint_pos"]))
    assert (table.shape, table) == ((300, 36), pytest.approx(expected, abs=1e-5))


def test_the_g1_starts_on_the_floor_in_the_pose_that_unitrees_runner_holds(runs):
    found, client = opened(runs / "g1-unitree")
    simulation = Simulation(client, found.facts, found.model, Conditions())
    assert simulation.data.joint("left_knee_joint").qpos == 0.3
    assert 0.02 < simulation.data.qpos[2] - found.facts["start_height"] < 0.04
    list(trials.samples(simulation, 0.02, 50))
    assert simulation.data.ncon > 0


def test_a_trained_go2_meets_the_bar_from_its_folder_alone_and_not_with_two_legs_swapped(tmp_path):
    """The policy is the last one of `mpstrain train --task go2_walk_flat algo.seed=18`."""
    folders.export_for("unitree", snapshot.find(REPOSITORY / "tests/robots/trained_go2"), tmp_path)
    commands = (0.05, -0.04, 0.05), (1, 0, 0), (-0.6, 0.4, 0.8), (0, 0, -0.8)
    printed = mpstrain(
        "sim2sim", tmp_path, *(f"--command={x},{y},{yaw}" for x, y, yaw in commands), "--seconds=4"
    ).stdout
    torque, margin, verdict = printed.splitlines()[-3:]
    assert ("nearest its limit" in torque, "end of its range" in margin) == (True, True)
    assert verdict == "4 of 4 commands meet the bar."
    assert robustness._try(opened(tmp_path)[0], Conditions(push=0.5), seed=2).errors["velocity_error"] < 0.15

    file = tmp_path / unitree.PARAMETERS
    file.write_text(file.read_text().replace("[0, 1, 2, 3, 4, 5,", "[3, 4, 5, 0, 1, 2,"))
    assert trials.try_commands(opened(tmp_path)[0], [(1, 0, 0)], 2, Conditions())[0].misses


def with_facts(run, **changes):
    stored = snapshot.find(run)
    spec = replace(stored.header.spec, deployment={**stored.header.spec.deployment, **changes})
    return replace(stored, header=stored.header.model_copy(update={"spec": spec}))


SCAN = [{"name": "height_scan", "size": 24, "scale": 1}]
REFUSED = {
    "observes height_scan, which Unitree's runner cannot supply": ("go2", "unitree", {"observation": SCAN}, None),
    "observes height_scan, which holosoma cannot supply": ("g1", "holosoma", {"observation": SCAN}, None),
    "observes gravity, which": ("go2", "unitree", {"own_terms": ["gravity"]}, None),
    "env.gait.pauses=true": ("g1", "unitree", {"gait_phase_is_0_at_a_zero_command": False}, None),
    "unitree_go1 is neither.*--motors FL_hip_joint,": ("go2", "unitree", {"robot": "unitree_go1"}, None),
    "each of the policy's joints once": ("go2", "unitree", {}, ["FL_hip_joint"] * 12),
    "by its torso_link": ("tracking", "unitree", {"anchor": "pelvis"}, None),
    "for a walking G1": ("go2", "holosoma", {}, None),
    "is for a walking G1": ("tracking", "holosoma", {}, None),
}


@pytest.mark.parametrize("said", REFUSED)
def test_what_a_controller_cannot_run_is_refused_and_nothing_is_written(runs, tmp_path, said):
    name, client, changes, motors = REFUSED[said]
    with pytest.raises(InputError, match=said):
        folders.export_for(client, with_facts(runs / name, **changes), tmp_path / "out", motors)
    assert not (tmp_path / "out").exists()


def test_a_users_term_is_known_as_such_under_one_of_our_names():
    task = GO2_WALK.with_terms(Observed("gravity", lambda world: -world.gravity, mirror="vector"))
    context = Context(num_envs=1, seed=0, device=torch.device("cpu"), simulator="mujoco")
    assert task(context).spec.deployment["own_terms"] == ["gravity"]
    assert "own_terms" not in GO2_WALK(context).spec.deployment


def test_a_folder_that_holds_anything_is_left_alone(runs):
    with pytest.raises(InputError, match="not an empty folder"):
        folders.export_for("unitree", snapshot.find(runs / "g1"), runs / "go2-unitree")


def test_a_policy_of_no_robot_is_refused(tmp_path):
    stored = snapshot.find(REPOSITORY / "tests/formats/2/run")
    with pytest.raises(InputError, match="is for a task of mpstrain"):
        folders.export_for("unitree", stored, tmp_path)


@pytest.mark.parametrize(
    ("old", "new"), [("gait_phase:", "wind:"), ("history_length: 3", "history_length: 1"), ("step_dt", "[")]
)
def test_a_folder_whose_parameters_no_longer_fit_is_refused(runs, tmp_path, old, new):
    file = shutil.copytree(runs / "go2-unitree", tmp_path / "copy") / unitree.PARAMETERS
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=r"deploy\.yaml .*does not fit the policy"):
        opened(tmp_path / "copy")


def test_the_command_tries_a_clip_from_its_first_frame_and_from_standing(runs):
    found = json.loads(mpstrain("sim2sim", runs / "tracking-unitree", "--json").stdout)
    assert [(row["start"], row["seconds"], row["misses"]) for row in found] == [
        (start, 5.98, ["fall"]) for start in ("clip", "standing")
    ]


def test_a_robot_that_is_carried_along_its_clip_has_the_error_of_its_one_wrong_joint(runs, monkeypatch):
    found, _ = opened(runs / "tracking-unitree")
    clip, wrist = found.clips[0].part(0, 20), found.facts["joint_names"].index("left_wrist_yaw_joint")

    def carried(simulation):
        """Stands in for the physics: the robot is elsewhere on the floor, and faces the other way."""
        for count in range(1, 1000):
            frame, qpos = clip.frame(count // 10), simulation.data.qpos
            qpos[:3], qpos[3:7], qpos[7:] = frame.position + np.array([3, 0, lift]), (0, 0, 0, 1), frame.angles
            qpos[7 + wrist] += 0.29
            yield count / 500

    monkeypatch.setattr(Simulation, "steps", carried)
    lift = 0.05
    assert trials.follow(found, clip, Conditions())[1:] == (
        None,
        pytest.approx({"body_error": 0.05, "joint_error": 0.01}),
    )
    lift = 0.31
    assert trials.follow(found, clip, Conditions())[1] == 0.02


def test_a_policy_that_falls_fails_the_gate_and_the_report_says_so_until_the_policy_changes(runs, tmp_path):
    run = shutil.copytree(runs / "g1", tmp_path / "g1")
    lines = mpstrain("sim2sim", run, "--robustness", "--tries=2", code=1).stdout.splitlines()
    assert lines[2].split() == ["delay", "20", "ms", "2", "of", "2", "?", "?", "?", "?", "FAILED"]
    assert lines[-1].endswith("20 ms, friction 0.4, friction 1.5, payload 10%, motor strength 80%, pushes 0.5 m/s.")

    def page():
        report.write([run], tmp_path / "report.html")
        return (tmp_path / "report.html").read_text()

    assert "it fails the gate with delay 10 ms, delay 20 ms" in page()
    mpstrain("train", "--resume", run, "algo.max_iterations=30")
    assert "Robustness" not in page()


def test_each_level_is_tried_by_itself_and_only_those_of_the_gate_get_all_the_tries(runs, monkeypatch):
    def one_try(_, conditions, seed):
        """Stands in for a policy that falls in its second try on a slippery floor."""
        met.add(conditions)
        limits = robustness.Limits(0.1 * (seed + 1), f"motor {seed}", 1 + seed, f"joint {seed}")
        falls = seed == 1 and conditions.friction == 0.4
        return robustness._Result(None, None) if falls else robustness._Result({"error": seed}, limits)

    met = set()
    monkeypatch.setattr(robustness, "_try", one_try)
    monkeypatch.setattr(robustness, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    rows = {row.label(): row for row in robustness.rows(None, Conditions(), 5)}
    gate = {"delay_ms": 20}, {"friction": 0.4}, {"friction": 1.5}, {"payload": 0.1}, {"strength": 0.8}, {"push": 0.5}
    assert {Conditions(**one) for one in gate} < met
    assert [(label, row.falls, row.tries) for label, row in rows.items() if row.falls] == [("friction 0.4", 1, 5)]
    slippery = rows["friction 0.4"]
    assert (slippery.errors, slippery.torque_joint, slippery.margin_joint) == ({"error": 2.25}, "motor 4", "joint 0")
    assert (rows["pushes 1 m/s"].tries, rows["pushes 1 m/s"].is_gate) == (1, False)
