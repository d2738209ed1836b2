import ctypes.util
import json
import os
import shutil
import subprocess

import imageio_ffmpeg
import numpy as np
import pytest
from matplotlib import image

from tests.programs import mpstrain, started, training
from tests.robots import made_up

OWN = """
from tests.robots import made_up
from mpstrain.robots import velocity_task
task = velocity_task(made_up.described("robot.xml", forward={forward!r}))
"""


def write_task(folder, forward):
    made_up.robot(folder, made_up.give(".//frame", euler="0 0 1.5707963"))
    (folder / "own.py").write_text(OWN.format(forward=forward))


def test_check_says_what_was_understood_and_marks_the_feet_and_the_way_forward(tmp_path):
    if not any(map(ctypes.util.find_library, ("OSMesa", "EGL"))):
        pytest.skip("rendering needs OSMesa or EGL: apt-get install libosmesa6")
    write_task(tmp_path, "y")
    found = json.loads(mpstrain("check", "own:task", "env.rewards.alive=3", "--json", cwd=tmp_path).stdout)
    assert (found["mass_kg"], found["height_m"]) == pytest.approx((made_up.MASS, made_up.HEIGHT), abs=0.001)
    assert found["feet"]["hind_left_paw"] == {
        "body": "hind_left_paw",
        "ahead_m": pytest.approx(-0.2),
        "left_m": pytest.approx(0.12),
    }
    assert [found["motors"][f"fore_left_{joint}"]["mirror"] for joint in ("splay", "hip")] == [
        "-fore_right_splay",
        "fore_right_hip",
    ]
    # A knee is 0.1 m behind its foot, which bears a quarter of the weight.
    assert found["motors"]["fore_left_knee"]["load_nm"] == pytest.approx(2.3, abs=0.5)
    assert (found["rewards"]["alive"]["per_s"], found["forward"]) == (pytest.approx(3), "y")
    red, green, blue, _ = np.moveaxis(image.imread(tmp_path / "own.check.png")[:, 640:1280], 2, 0)
    arrow, feet = (np.nonzero((red > 2.5 * blue + 0.1) & mask)[1] for mask in (green < red / 3, green > red / 2))
    assert feet.min() < 320 < feet.max() < arrow.max()
    assert arrow.min() > 310, "seen from the right, the arrow points right"


def test_check_refuses_a_robot_in_doubt_and_a_task_with_none(tmp_path):
    write_task(tmp_path, None)
    assert 'perhaps to "y"' in mpstrain("check", "own:task", code=2, cwd=tmp_path).stderr
    assert "has no robot" in mpstrain("check", "pendulum", code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.glob("*.png"))


@pytest.mark.slow
def test_check_prints_tables_and_films_the_random_policy(tmp_path):
    lines = mpstrain("check", "go2_walk_flat", "--video", "-o", "a.png", cwd=tmp_path).stdout.splitlines()
    assert ["FL_calf_joint", "-1.50", "0.80"] in [line.split()[:3] for line in lines]
    assert imageio_ffmpeg.count_frames_and_secs(str(tmp_path / "a.mp4"))[0] == 100


@pytest.fixture
def screen():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("the viewer's test needs a screen: apt-get install xvfb xdotool libgl1 libgl1-mesa-dri")
    with started("-displayfd", "1", "-screen", "0", "640x480x24", program=["Xvfb"], stdout=subprocess.PIPE) as server:
        yield {"DISPLAY": f":{server.stdout.readline().strip()}"}


TELLING = """
import sys
from mpstrain.robots import GO2_WALK, Measure

seen = [None]

def tell(world):
    if len(world.command) == 1 and seen != (now := [round(part, 2) for part in world.command[0].tolist()]):
        print("the policy is told", now, file=sys.stderr, flush=True)
        seen[:] = now
    return world.command[:, 0]

task = GO2_WALK.with_terms(Measure("told", tell))
"""


@pytest.mark.slow
def test_keys_in_the_viewer_steer_the_robot_within_its_ranges(tmp_path, screen):
    (tmp_path / "own.py").write_text(TELLING)
    mpstrain(*training("run", {"algo.max_iterations": 4}, "own:task", "fastsac"), cwd=tmp_path)
    words = "play", tmp_path / "run", "--viewer"
    assert "needs a screen" in mpstrain(*words, env={"DISPLAY": None, "WAYLAND_DISPLAY": None}, code=2).stderr
    mpstrain(*words, "--max-steps=3", env=screen)

    def xdotool(*words):
        return subprocess.check_output(["xdotool", *words], env=os.environ | screen, text=True, timeout=60).strip()

    with started(*words, "--command=0.9,0,0", env=screen, stderr=subprocess.PIPE) as viewer:
        assert any("the policy is told [0.9, 0.0, 0.0]" in line for line in viewer.stderr)
        xdotool("windowfocus", "--sync", xdotool("search", "--sync", "--name", "MuJoCo"))
        for key, told in (
            ("Up", [1.0, 0.0, 0.0]),
            ("Left", [1.0, 0.0, 0.2]),
            ("End", [1.0, -0.1, 0.2]),
            ("Return", [0.0] * 3),
        ):
            xdotool("key", key)
            assert next(line for line in viewer.stderr if "is told" in line) == f"the policy is told {told}\n"
