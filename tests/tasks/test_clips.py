import zipfile

import numpy as np
import pytest

from mpstrain.contract.report.errors import InputError
from mpstrain.tasks.g1 import clips, robot
from mpstrain.tasks.g1.tracking import BODIES
from tests import holosoma


@pytest.fixture(scope="module")
def model():
    return robot.build_model(None)


@pytest.fixture(scope="module")
def unilab(model):
    """That layout: no names, and every body in the model's order, the world first."""
    made = clips.generate_clip(model, [model.body(i).name for i in range(model.nbody)])
    return made._asdict() | {"fps": np.array([50])}


def read(tmp_path, model, arrays):
    np.savez(tmp_path / "clip.npz", **{name: array for name, array in arrays.items() if array is not None})
    return clips.read_clip(str(tmp_path / "clip.npz"), model, BODIES)


def same(first, second, tolerance=1e-9):
    return all(np.allclose(a, b, atol=tolerance) for a, b in zip(first, second, strict=True))


def test_unilabs_layout_loads(tmp_path, model, unilab):
    assert (unilab["joint_pos"].shape[1], unilab["body_pos_w"].shape[1]) == (29, 31)
    assert same(read(tmp_path, model, unilab), clips.generate_clip(model, BODIES))


@pytest.mark.slow
def test_a_real_holosoma_clip_loads_and_is_matched_by_name(tmp_path, model):
    arrays = dict(np.load(holosoma.clip()))
    clip = clips.read_clip(str(holosoma.clip()), model, BODIES)
    assert np.allclose(clip.joint_pos, arrays["joint_pos"][:, 7:])
    assert np.allclose(clip.body_pos_w[:, 1], arrays["body_pos_w"][:, list(arrays["body_names"]).index("torso_link")])
    turned = {
        name: array[..., ::-1] if "names" in name else array[:, ::-1] for name, array in arrays.items() if name != "fps"
    }
    turned |= {"fps": arrays["fps"], "joint_pos": turned["joint_pos"][:, :29], "joint_vel": turned["joint_vel"][:, :29]}
    assert same(read(tmp_path, model, turned), clip)


def test_a_30_fps_clip_is_resampled_to_the_control_rate(tmp_path, model, unilab):
    slow = unilab | {
        "fps": np.array(30.0),
        "body_quat_w": unilab["body_quat_w"] * (-1) ** np.arange(300)[:, None, None],
    }
    found, original = read(tmp_path, model, slow), clips.generate_clip(model, BODIES)
    assert len(found.joint_pos) == 299 * 50 // 30 + 1
    assert np.allclose(found.joint_pos[::5], original.joint_pos[::3])
    assert np.allclose(found.joint_pos[1], 0.4 * original.joint_pos[0] + 0.6 * original.joint_pos[1])
    assert np.abs((found.body_quat_w[1:] * found.body_quat_w[:-1]).sum(-1)).min() > 0.999


FLAWS = {
    "lacks body_quat_w": lambda a: {"body_quat_w": None},
    r"joint_pos of shape \(300, 23\).*another robot": lambda a: {"joint_pos": a["joint_pos"][:, :23]},
    "has no left_hip_pitch_joint, so it is for another robot": lambda a: {"joint_names": np.array(["FL_hip"] * 29)},
    "from where its joint angles put": lambda a: {"body_pos_w": a["body_pos_w"] * 1.3},
    "x, y, z, w quaternions": lambda a: {"body_quat_w": np.roll(a["body_quat_w"], -1, axis=-1)},
    "NaN or infinity in joint_vel": lambda a: {"joint_vel": a["joint_vel"] * np.nan},
    "one number from 1": lambda a: {"fps": np.array(0)},
    "plain arrays": lambda a: {"fps": np.array([{}])},
    "to 3600 s": lambda a: {name: np.repeat(array, 13, axis=0) for name, array in a.items()} | {"fps": np.array(1)},
}


@pytest.mark.parametrize("said", FLAWS)
def test_a_flawed_clip_is_refused_by_name(tmp_path, model, unilab, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path, model, unilab | FLAWS[said](unilab))


def test_a_zip_bomb_is_refused_unopened(tmp_path, model):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("joint_pos.npy", b"")
        archive.filelist[0].file_size = clips.MAX_BYTES + 1
    with pytest.raises(InputError, match="over the limit"):
        clips.read_clip(str(tmp_path / "bomb.npz"), model, BODIES)
