import ctypes.util
import json
import pickle
import re
import subprocess
import sys
import zipfile
from functools import partial

import imageio_ffmpeg
import numpy as np
import openpyxl
import pytest
import torch
from scipy.spatial.transform import Rotation

from mpstrain.api.errors import InputError
from mpstrain.config.registry import find_task
from mpstrain.env import Context
from mpstrain.results.evaluate import evaluate
from mpstrain.robots import G1, G1_TRACKING, clip_tables, tracking_task
from mpstrain.robots.clips import compute_frames, read_clip
from tests import holosoma
from tests.programs import mpstrain, summary, training
from tests.robots import clip_files, made_up, placed
from tests.robots.clip_files import MODEL, save

LAYOUTS = {
    "unilab": (clip_files.unilab, "MuJoCo's order"),
    "wrong spin": (clip_files.wrong_spin, "MuJoCo's order"),
    "zero velocity": (clip_files.zero_velocity, "MuJoCo's order"),
    "mjlab": (clip_files.mjlab, "MuJoCo's order"),
    "beyondmimic": (clip_files.beyondmimic, "Isaac Lab's order"),
    "beyondmimic with hands": (partial(clip_files.beyondmimic, (23, 30)), "Isaac Lab's order"),
    "a few bodies": (lambda: clip_files.with_columns(clip_files.unilab(), [1, 7, 13, 23, 30]), "MuJoCo's order"),
    "amp": (clip_files.amp, "by name"),
    "amp with 11 bodies": (partial(clip_files.amp, range(1, 31, 3)), "by name"),
    "lafan1": (clip_files.lafan1, "a table"),
    "gmr, converted": (clip_files.gmr, "GMR"),
}


def read(folder, made, fps=None):
    return read_clip(save(folder, made), MODEL, fps)


def frames_of(clip):
    return compute_frames(clip.motion, MODEL, range(1, MODEL.nbody), 50)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_true_poses_and_velocities(tmp_path, layout):
    make, said = LAYOUTS[layout]
    clip, true = read(tmp_path, make(), 30 if layout == "lafan1" else None), clip_files.unilab()
    found = frames_of(clip)
    assert said in clip.layout
    assert (clip.faults + clip.warnings, bool(clip.notes)) == ([], layout in ("wrong spin", "zero velocity"))
    assert np.allclose(found.qpos[:, 7:], true["joint_pos"], atol=1e-3)
    assert np.allclose(found.position, true["body_pos_w"][:, 1:], atol=1e-3)
    assert np.allclose(found.velocity[1:-1], true["body_lin_vel_w"][1:-1, 1:], atol=0.03)
    assert np.allclose(found.spin[1:-1], true["body_ang_vel_w"][1:-1, 1:], atol=0.05)


@pytest.mark.slow
def test_a_real_holosoma_clip_is_matched_by_name(tmp_path):
    arrays, clip = dict(np.load(holosoma.clip())), read_clip(holosoma.clip(), MODEL)
    assert np.allclose(clip.motion.qpos[:, 7:], arrays["joint_pos"][:, 7:])
    assert clip.faults + clip.warnings == []
    turned = {
        name: array[..., ::-1] if "names" in name else array[:, ::-1] for name, array in arrays.items() if name != "fps"
    }
    turned |= {"fps": arrays["fps"], "joint_pos": turned["joint_pos"][:, :29]}
    assert np.allclose(read(tmp_path, turned).motion.qpos, clip.motion.qpos)


def test_a_quaternion_that_changes_its_sign_is_blended_as_one_rotation(tmp_path):
    arrays = clip_files.unilab(30)
    arrays["body_quat_w"] *= (-1) ** np.arange(31)[:, None, None]
    assert np.allclose(frames_of(read(tmp_path, arrays)).spin[:, 0], clip_files.SPIN, atol=0.01)


def test_a_csv_takes_the_given_rate_and_is_faulty_without_one(tmp_path):
    assumed, given = (read(tmp_path, clip_files.lafan1(60), fps) for fps in (None, 60))
    assert (assumed.motion.seconds, given.motion.seconds, given.warnings) == (2, 1, [])
    assert "no frame rate. Set env.motion_fps" in assumed.faults[0]
    assert "gives its own frame rate, 50" in read(tmp_path, clip_files.unilab(), 60).warnings[0]


SAVINGS = {
    "a byte order mark and spaces": lambda text: b"\xef\xbb\xbf" + text.replace(b",", b", ") + b"\r\n",
    "semicolons": lambda text: b"sep=;\r\n" + text.replace(b",", b";"),
    "tabs in UTF-16": lambda text: text.replace(b",", b"\t").decode().encode("utf-16"),
    "spaces": lambda text: b"  " + text.replace(b",", b"   "),
    "old Mac line ends": lambda text: text.replace(b"\r\n", b"\r"),
    "decimal commas": lambda text: text.replace(b",", b";").replace(b".", b","),
    "quoted decimal commas": lambda text: re.sub(rb"(-?\d+)\.(\d+)", rb'"\1,\2"', text),
    "empty cells after the data": lambda text: text.replace(b"\r\n", b",\r\n") + b",,,\r\n  \r\n",
    "numpy's header": lambda text: b"# x,y,z\n" + text,
    "a header": lambda text: b",".join(b"column %d" % at for at in range(36)) + b"\n" + text,
    "pandas's header and index": lambda text: (
        b"".join(b",%d" % at for at in range(36)) + b"".join(b"\n%d,%s" % row for row in enumerate(text.split()))
    ),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("suffix", [".CSV", ".tsv", ".txt"])
def test_a_table_as_people_save_it_is_the_same_clip(tmp_path, saving, suffix):
    clean = save(tmp_path, clip_files.lafan1())
    (saved := tmp_path / f"Walk 1{suffix}").write_bytes(SAVINGS[saving](clean.read_bytes()))
    assert np.array_equal(read_clip(saved, MODEL).motion.qpos, read_clip(clean, MODEL).motion.qpos)


def as_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows.tolist():
        workbook.active.append(row)
    workbook.save(path)


def with_names_and_times(path, rows):
    names = ["time", "x", "y", "z", "qx", "qy", "qz", "qw", *G1.joints[::-1]]
    np.savetxt(path, np.column_stack((np.arange(31) / 30, rows[:, :7], rows[:, :6:-1])), header=" ".join(names))


def as_bones_seed(path, rows):
    root = [f"root_{kind}{axis}" for kind in ("translate", "rotate") for axis in "XYZ"]
    euler = Rotation.from_quat(rows[:, 3:7]).as_euler("xyz", degrees=True)
    table = np.column_stack((np.arange(31), 100 * rows[:, :3], euler, np.degrees(rows[:, 7:])))
    np.savetxt(
        path, table, delimiter=",", comments="", header=",".join(["Frame", *root, *(f"{j}_dof" for j in G1.joints)])
    )


@pytest.mark.parametrize(
    ("name", "write", "fps"),
    [
        ("a.xlsx", as_workbook, 30),
        ("a.npy", np.save, 30),
        ("a.txt", with_names_and_times, None),
        ("a.csv", as_bones_seed, 30),
    ],
)
def test_other_kinds_of_table_give_the_same_motion(tmp_path, name, write, fps):
    write(tmp_path / name, clip_files.lafan1())
    clip = read_clip(tmp_path / name, MODEL, fps)
    assert (clip.faults, clip.motion.fps) == ([], 30)
    assert np.allclose(frames_of(clip).position, frames_of(read(tmp_path, clip_files.lafan1(), 30)).position, atol=1e-5)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 2, 3, 0]], ids=["w first", "w last"])
@pytest.mark.parametrize("heading", [0, 1, 1.6, 3.14159, -2])
def test_either_order_of_a_quaternion_is_read_rightly_whichever_way_the_robot_faces(tmp_path, heading, order):
    """The robot rocks about its left foot."""
    poses = []
    for time in np.arange(31) / 30:
        turn = placed.rotation(placed.Z, heading) @ placed.rotation((1, 1, 0), 0.08 * np.sin(6 * time))
        poses.append(placed.qpos_of(turn @ (0, -0.12, 0.757), turn, placed.STANDING))
    rows = np.array(poses)
    rows[:, 3:7] = rows[:, 3:7][:, order]
    assert np.allclose(read(tmp_path, rows, 30).motion.qpos, poses, atol=1e-5)


def test_the_bodies_of_an_npz_tell_its_quaternions_order_and_a_key_tells_a_tables(tmp_path):
    arrays = clip_files.unilab()
    turned = read(tmp_path, arrays | {"body_quat_w": np.roll(arrays["body_quat_w"], -1, axis=-1)})
    assert np.allclose(turned.motion.qpos, clip_files.poses(50), atol=1e-5)
    forced = read_clip(save(tmp_path, clip_files.poses(30)), MODEL, 30, "xyzw")
    assert np.allclose(forced.motion.qpos[:, 3], clip_files.poses(30)[:, 6], atol=1e-5)


MISREADINGS = {
    "in frame 0 .*#N/A": lambda text: b"#N/A" + text[text.index(b",") :],
    "has 35 numbers in frame 30": lambda text: text[: text.rindex(b",")],
    "cannot be read in frame 1": lambda text: re.sub(rb"\n[^,]+", b"\n", text, count=1),
    "is not text": lambda text: text + b"\xff\xfe\x00",
}


@pytest.mark.parametrize("said", MISREADINGS)
def test_a_table_with_a_hole_is_refused_with_its_place(tmp_path, said):
    path = save(tmp_path, clip_files.lafan1())
    path.write_bytes(MISREADINGS[said](path.read_bytes()))
    with pytest.raises(InputError, match=said):
        read_clip(path, MODEL)


def test_each_file_of_a_folder_that_may_be_a_clip_is_read_or_refused_by_name(tmp_path):
    for name in ("a.csv", "b.CSV", "c.txt", "d.tsv"):
        np.savetxt(tmp_path / name, clip_files.lafan1())
    for name in ("README.txt", "preview.mp4", "e.pkl"):
        (tmp_path / name).write_text("no table")
    keys = {"motion_file": str(tmp_path), "motion_fps": 30}
    with pytest.raises(InputError, match=r"e\.pkl is a pickle"):
        placed.build("g1_motion_tracking", **keys)
    save(tmp_path, clip_files.gmr(), "e")
    assert len(placed.build("g1_motion_tracking", **keys)._command._firsts) == 5


def test_any_robot_can_track_a_clip(tmp_path):
    task = tracking_task(made_up.robot(tmp_path))
    with pytest.raises(InputError, match="needs a clip to follow"):
        made_up.build(task)
    rows = np.array([[0, 0, made_up.HEIGHT, 0, 0, 0, 1, *[0, 0.6, -1.2] * 4]] * 61)
    still, rising = (
        made_up.build(task, motion_file=str(save(tmp_path, table)), motion_fps=30)
        for table in (rows, changed(rows.copy(), 2, lambda z: z + np.arange(61) / 50))
    )
    for made in (still, rising):
        made.begin_evaluation()
        made.reset(torch.ones(2, dtype=torch.bool))
    *_, (good, bad) = ((still.step(torch.zeros(2, 12)), rising.step(torch.zeros(2, 12))) for _ in range(40))
    assert good.metrics["task/body_error"].max() < 0.02
    assert (good.terminated.tolist(), bad.terminated.tolist()) == ([False] * 2, [True] * 2)


def changed(rows, columns, change):
    rows[:, columns] = change(rows[:, columns])
    return rows


DOUBTS = {
    r"lies 3\d cm in the floor": lambda rows: changed(rows, 2, lambda z: z - 0.3),
    "never comes within": lambda rows: changed(rows, 2, lambda z: 100 * z),
    "rad past its limit": lambda rows: changed(rows, slice(7, None), np.degrees),
    "upside down": lambda rows: changed(rows, slice(3, 7), lambda quat: [0, 1, 0, 0]),
}
MOMENTS = {
    r"jump of the root at 1\.0 s": lambda rows: np.vstack((rows, changed(rows.copy(), 0, lambda x: x + 3))),
    r"lies 1\d cm in the floor": lambda rows: changed(rows, 2, lambda z: z - 0.12 * (np.arange(len(z)) == 9)),
}


@pytest.mark.parametrize("said", DOUBTS)
def test_a_clip_that_no_robot_could_follow_is_refused_unless_the_user_accepts_it(tmp_path, caplog, said):
    keys = {"motion_file": str(save(tmp_path, DOUBTS[said](clip_files.lafan1()))), "motion_fps": 30}
    context = Context(num_envs=1, seed=0, device=torch.device("cpu"), simulator="mujoco")
    with pytest.raises(InputError, match=r"clip\.csv .*env\.accept_odd_clips"):
        G1_TRACKING(context, **keys)
    G1_TRACKING(context, **keys, accept_odd_clips=True)
    assert re.search(said, caplog.text)


@pytest.mark.parametrize("said", MOMENTS)
def test_a_moment_that_looks_wrong_gets_a_warning(tmp_path, said):
    clip = read(tmp_path, MOMENTS[said](clip_files.lafan1()), 30)
    assert (clip.faults, bool(re.search(said, " ".join(clip.warnings)))) == ([], True)


def test_a_table_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="over the limit of 1,073,741,824"):
        read_clip(tmp_path / "large.csv", MODEL, 30)


FLAWS = {
    "lacks body_quat_w": lambda a: a | {"body_quat_w": None},
    r"joint_pos of shape \(51, 23\).*another robot": lambda a: a | {"joint_pos": a["joint_pos"][:, :23]},
    "has no left_hip_pitch_joint, so it is for another robot": lambda a: a | {"joint_names": ["FL_hip"] * 29},
    "has no pelvis": lambda a: a | {"body_names": ["trunk"] * 31},
    "from where its joint angles put": lambda a: a | {"body_pos_w": a["body_pos_w"] * 1.3},
    "an order that needs joint_names": lambda a: a | {"joint_pos": a["joint_pos"][:, ::-1]},
    "body_quat_w of shape": lambda a: a | {"body_quat_w": a["body_quat_w"][1:]},
    "NaN or infinity in joint_pos": lambda a: a | {"joint_pos": a["joint_pos"] * np.nan},
    "one number from 1": lambda a: a | {"fps": np.array(0)},
    "plain arrays": lambda a: a | {"fps": np.array([{}])},
    "to 3600 s": lambda a: {name: np.repeat(array, 80, axis=0) for name, array in a.items()} | {"fps": np.array(1)},
    "has 35 columns. A row needs 36": lambda a: clip_files.lafan1()[:, 1:],
    "has 0 columns": lambda a: np.zeros((0, 36)),
    "lasts 0 s": lambda a: clip_files.lafan1()[:1],
    "no unit quaternion": lambda a: np.roll(clip_files.lafan1(), 3, axis=1),
    "NaN or infinity in frame 0": lambda a: clip_files.lafan1() * np.nan,
}


@pytest.mark.parametrize("said", FLAWS)
def test_a_flawed_clip_is_refused_by_name(tmp_path, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path, FLAWS[said](clip_files.unilab()))


@pytest.mark.parametrize("name", ["clip.npz", "clip.csv", "clip.pkl"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 1000000\n")
    with pytest.raises(InputError, match="git lfs pull"):
        read_clip(tmp_path / name, MODEL)


def test_a_pickle_is_never_opened_and_the_command_in_the_refusal_converts_it(tmp_path, monkeypatch):
    (tmp_path / "clip.pkl").write_bytes(pickle.dumps(clip_files.gmr()))
    monkeypatch.setattr(pickle, "load", None)
    with pytest.raises(InputError, match="is a pickle") as refusal:
        read_clip(tmp_path / "clip.pkl", MODEL)
    command = refusal.value.message.partition("convert it: python")[2]
    subprocess.run(f'"{sys.executable}"{command}', shell=True, check=True, cwd=tmp_path)
    assert np.allclose(read_clip(tmp_path / "clip.npz", MODEL).motion.qpos, clip_files.poses(30))


def test_a_zip_bomb_is_refused_unopened(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("joint_pos.npy", b"")
        archive.filelist[0].file_size = clip_tables.MAX_BYTES + 1
    with pytest.raises(InputError, match="over the limit"):
        read_clip(tmp_path / "bomb.npz", MODEL)


@pytest.fixture
def two_clips(tmp_path):
    """The first has frames 0 to 50, and the second, at another place, has frames 51 to 151."""
    (folder := tmp_path / "clips").mkdir()
    (folder / "._a.npz").write_text("macOS leaves these")
    (folder / "notes.txt").write_text("not a clip")
    return (
        folder,
        save(folder, clip_files.mjlab(), "a"),
        save(folder, changed(clip_files.lafan1(60), 1, np.negative), "b"),
    )


@pytest.mark.parametrize("form", ["folder", "list", "text"])
def test_episodes_start_in_every_clip_and_never_run_into_the_next(two_clips, form):
    folder, *files = map(str, two_clips)
    named = {"folder": folder, "list": files, "text": f"[{files[0]}, {files[1]}]"}[form]
    task = placed.build("g1_motion_tracking", 64, motion_file=named, motion_fps=30)
    frames, sides = placed.state_of(task, "frame"), task.simulator.state().qpos[:, 1]
    assert torch.equal(sides, torch.where(frames < 51, 1.0, -1.0))
    assert 10 < (frames < 51).sum() < 32
    placed.set_state(task, frame=[48, 49, 50, 150] * 16)
    step = task.step(torch.zeros(64, 29))
    assert (frames[:4].tolist(), step.truncated[:4].tolist()) == ([49, 50, 50, 151], [False, True, True, True])


def test_an_evaluation_plays_each_clip_from_its_start_to_its_end_and_gives_the_share_finished(two_clips):
    never_lost = {"terms.lost.height": 100, "terms.lost.tilt": 100, "episode_seconds": 0.5}
    found = []
    for keys in (never_lost, {"terms.lost.height": 0.01}):
        task = placed.build("g1_motion_tracking", 4, motion_file=str(two_clips[0]), motion_fps=30, **keys)
        found.append(evaluate(task, lambda _: torch.zeros(4, 29), torch.ones(4, dtype=torch.bool), 4))
    assert found[0].evaluation.mean_length == (50 + 100) / 2
    assert [(played.measures["clips_finished"], played.measures["falls"]) for played in found] == [(1, 0), (0, 1)]
    finished, lost = (played.measures for played in found)
    assert (finished["clip_missed"], lost["clip_missed"]) == (
        0,
        pytest.approx(1 - found[1].evaluation.mean_length / 75, abs=0.02),
    )
    assert found[1].score == pytest.approx(-lost["clip_missed"] - lost["body_error"])


@pytest.mark.parametrize(("whole", "length"), [(True, 50), (False, 5)])
def test_an_evaluation_cuts_no_episode_of_a_robot_short(two_clips, monkeypatch, whole, length):
    monkeypatch.setattr("mpstrain.results.evaluate.MAX_EPISODE_STEPS", 3)
    keys = {"terms.lost.height": 100, "terms.lost.tilt": 100, "episode_seconds": 0.1, "evaluate_whole_clips": whole}
    task = placed.build("g1_motion_tracking", 1, motion_file=str(two_clips[1]), **keys)
    played = evaluate(task, lambda _: torch.zeros(1, 29), torch.ones(1, dtype=torch.bool), 1)
    assert played.evaluation.mean_length == length


def test_names_in_a_list_stay_as_they_were_typed():
    options = find_task("g1_motion_tracking").checked_options
    for typed, meant in (("[007, no]", ["007", "no"]), ('["a, b.csv"]', ["a, b.csv"]), ("007", "007"), ("null", None)):
        assert options({"env.motion_file": typed}).motion_file == meant


def test_a_run_records_each_clips_whole_path_and_repeats_its_warnings(two_clips, tmp_path):
    keys = {"algo.max_iterations": 3, "env.motion_file": "[clips/a.npz,clips/b.csv]", "env.motion_fps": 30}
    mpstrain(*training("run", keys, "g1_motion_tracking"), cwd=tmp_path)
    values = json.loads((tmp_path / "run/run_config.json").read_text())["values"]
    assert values["env.motion_file"] == list(map(str, two_clips[1:]))
    (warning,) = summary(tmp_path / "run")["warnings"]
    assert "a.npz gives its own frame rate" in warning


def test_the_clip_command_says_what_it_found_and_films_it(tmp_path):
    if not any(map(ctypes.util.find_library, ("OSMesa", "EGL"))):
        pytest.skip("rendering needs OSMesa or EGL: apt-get install libosmesa6")
    file = save(tmp_path, changed(clip_files.lafan1()[:3], 2, lambda z: z - 0.3))
    done = mpstrain("clip", file, "--fps=50", "--json", "--video", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (found["frames"], found["seconds"], found["video"]) == (3, 0.04, "clip.clip.mp4")
    assert "in the floor" in found["warnings"][0]
    assert found["warnings"][0] in done.stderr
    _, *pictures = imageio_ffmpeg.read_frames(str(tmp_path / "clip.clip.mp4"))
    assert len(set(pictures)) == 3


def test_the_names_of_the_columns_count_above_a_row_of_units_and_wherever_the_joints_stand(tmp_path):
    rows, root = clip_files.lafan1(), ["x", "y", "z", "qx", "qy", "qz", "qw"]

    def written(names, table):
        header = f"A walk\n{','.join(names)}\n{','.join(['si'] * 36)}"
        np.savetxt(path := tmp_path / "a.csv", table, delimiter=",", header=header, comments="")
        return read_clip(path, MODEL, 30)

    found = written([*G1.joints[::-1], *root], np.hstack((rows[:, :6:-1], rows[:, :7])))
    assert np.allclose(found.motion.qpos, clip_files.poses(30))
    with pytest.raises(InputError, match="begins with qw, qz"):
        written([*root, *G1.joints][::-1], rows[:, ::-1])
