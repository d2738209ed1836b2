import ctypes.util
import json
import re

import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
import torch

from mpstrain.api.errors import InputError, MpstrainError
from mpstrain.cli.bench import sharing
from mpstrain.results import export, report
from mpstrain.run import scalars, snapshot
from tests.programs import mpstrain, summary, training
from tests.testbed.cache import REPOSITORY

PENDULUM = REPOSITORY / "tests/formats/1/run"
pytestmark = pytest.mark.xdist_group("results")


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    run = tmp_path_factory.mktemp("results") / "<b>$walk$"
    mpstrain(*training(run, task="g1_walk_flat", algo="flashsac"))
    return run


@pytest.mark.parametrize("which", ["normaliser", "batch norm"])
def test_onnx_takes_raw_observations_in_any_batch_and_gives_the_live_policys_actions(walker, tmp_path, which):
    stored = snapshot.find(PENDULUM if which == "normaliser" else walker)
    export.export(stored, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    described = json.loads((tmp_path / "policy.json").read_text())
    for count in (1, 7):
        raw = torch.randn(count, stored.header.spec.obs_dim)
        expected = stored.policy()(raw) * torch.tensor(described["action_high"])
        assert np.allclose(session.run(["action"], {"observation": raw.numpy()})[0], expected, atol=1e-4)
    for pair in described["examples"]:
        assert np.allclose(
            session.run(None, {"observation": np.float32([pair["observation"]])})[0], pair["action"], atol=1e-4
        )
    assert json.loads(session.get_modelmeta().custom_metadata_map["mpstrain"]) == described
    one_observation = sum(term["size"] for term in described["observation"])
    assert one_observation * described.get("history", 1) == described["observation_size"]
    if which == "batch norm":
        assert {len(described[name]) for name in ("joint_names", "standing_pose", "kp", "kv")} == {29}
        assert (described["control_hz"], described["action_scale"]) == (50, 1.3)
    with pytest.raises(MpstrainError, match="differs from the policy"):
        export.check((tmp_path / "policy.onnx").read_bytes(), [(raw, expected + 0.01)], 2)


@pytest.mark.slow
def test_a_video_is_rendered_with_no_display(walker):
    if not any(map(ctypes.util.find_library, ("OSMesa", "EGL"))):
        pytest.skip("rendering needs OSMesa or EGL: apt-get install libosmesa6")
    mpstrain("play", walker, "--video", "--max-steps=3", env={"DISPLAY": ""})
    described, *frames = imageio_ffmpeg.read_frames(str(walker / "play.mp4"))
    assert (described["size"], described["fps"], len(frames)) == ((640, 480), 50, 3)
    assert np.frombuffer(frames[0], np.uint8).std() > 20


def test_the_report_is_one_page_that_loads_nothing_and_shows_names_as_text(walker, tmp_path):
    report.write([walker, PENDULUM], tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+)', text)) == {"data"}
    assert "<b>" not in text
    for expected in (
        "&lt;b&gt;$walk$",
        "reward/foot_height",
        "25 of 25 chunks",
        "20 of 20 chunks",
        "algo.max_iterations",
    ):
        assert expected in text


def test_an_event_file_that_was_cut_short_reads_up_to_the_cut(tmp_path):
    writer = scalars.ScalarWriter(tmp_path, 1)
    for iteration in (1, 2):
        writer.add(iteration, {"x": iteration})
    writer.flush(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-7])
    assert scalars.read_points(tmp_path) == {1: {"x": 1}}


def test_any_damaged_byte_of_an_event_file_costs_one_point_at_most_and_is_said_with_the_file(tmp_path):
    writer = scalars.ScalarWriter(tmp_path, 1)
    for iteration in range(1, 5):
        writer.add(iteration, {"x": iteration})
    writer.flush(tmp_path)
    (file,) = tmp_path.iterdir()
    sound = file.read_bytes()
    for at in range(len(sound)):
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 0x10]) + sound[at + 1 :])
        points = scalars.read_points(tmp_path, (said := []).append)
        assert len(points) >= 3
        assert all(point == {"x": iteration} for iteration, point in points.items())
        assert [str(file) in text for text in said] == [True]


def test_a_damaged_snapshot_is_refused(tmp_path):
    (tmp_path / "policy").write_bytes((PENDULUM / "best_policy.safetensors").read_bytes()[:-500] + bytes(500))
    with pytest.raises(InputError, match="damaged"):
        snapshot.find(tmp_path / "policy")


def test_the_sharing_benchmark_takes_only_runs_whose_evidence_fits_their_arm(walker, tmp_path):
    plain = sharing.read_run(walker, "default", 10)
    faster = plain | {"arm": "mps", "steps_per_s": plain["steps_per_s"] * 1.15}
    assert [sharing.compare([plain, faster], target)["passed"] for target in (None, 10, 20)] == [True, True, False]
    assert "+15.0%, which misses +20%" in sharing.table(sharing.compare([plain, faster], 20))
    with pytest.raises(MpstrainError, match="no proof of MPS"):
        sharing.read_run(walker, "mps", 10)
    ambient = summary(walker)
    ambient["runtime_manifest"]["cuda_process_sharing"] |= {"effective": "mps", "control_pipe": "/elsewhere/control"}
    (tmp_path / "run_summary.json").write_text(json.dumps(ambient))
    with pytest.raises(MpstrainError, match="ran under the MPS daemon at /elsewhere"):
        sharing.read_run(tmp_path, "default", 10)


@pytest.mark.parametrize(
    ("block", "change", "said"),
    [
        ("replay_ingress", {"dropped_batches": 2}, "2 batches were dropped"),
        ("replay_ingress", {"early_returns": 1}, "1 writes were abandoned"),
        ("replay_ingress", {"occupancy": 1}, "1 chunks were left waiting"),
        ("replay_ingress", {"release_sequence": 24}, "25 chunks were published and 24 used, of 25"),
        ("shutdown", {"cleanup_errors": ["TimeoutError: stuck"]}, "clean-up failed with TimeoutError: stuck"),
    ],
)
def test_the_sharing_benchmark_refuses_a_run_that_is_not_sound(walker, tmp_path, block, change, said):
    spoiled = summary(walker)
    spoiled["runtime_manifest"][block] |= change
    (tmp_path / "run_summary.json").write_text(json.dumps(spoiled))
    with pytest.raises(MpstrainError, match=said):
        sharing.read_run(tmp_path, "default", 10)
