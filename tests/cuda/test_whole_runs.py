"""The trainer under MPS on the simulated GPU, as a user starts it."""

import functools
import os
import signal
import subprocess

import psutil
import pytest

from mpstrain.run import layout, records
from tests.programs import is_clean, last_report, summary, training
from tests.testbed.commands import wait_until
from tests.testbed.drivers import counts

pytestmark = pytest.mark.slow

MPS = {"training.cuda_process_sharing": "mps"}
OUR_LINES = ("run directory:", "MPS is in effect", "fastsac on", "iteration ", "completed ", "the last check")


def test_graphs_the_pipeline_and_a_kill_after_a_checkpoint_by_the_clock_change_nothing(gpu, tmp_path):
    gpu.start()
    settings = MPS | {"algo.max_iterations": 300, "training.env_steps_per_sync": 2, "algo.save_interval": 0}
    plain, cut = tmp_path / "plain", tmp_path / "cut"
    gpu.mpstrain(*training(plain, settings | {"algo.algo_params.use_compile": False}, algo="warpsac"))
    fast = settings | {"training.replay_pipeline": "gpu_resident", "algo.save_interval_s": 0.5}
    trainer = gpu.started(*training(cut, fast, algo="warpsac"), stderr=subprocess.DEVNULL)
    wait_until(lambda: layout.checkpoints(cut), "a checkpoint", interval=0.01)
    trainer.send_signal(signal.SIGKILL)
    trainer.wait()
    gpu.mpstrain(*training(cut, fast, algo="warpsac"))
    found, execution = summary(cut), summary(cut)["runtime_manifest"]["execution"]
    assert 0 < found["resumed_from_iteration"] < 300
    assert (execution["cuda_graph"], execution["collector"]["task"]["cuda_graph"], is_clean(cut)) == (True, True, True)
    assert (found["policy_sha256"], found["warnings"]) == (summary(plain)["policy_sha256"], [])


def test_a_task_on_the_host_runs_eagerly_beside_a_graphed_actor_with_no_warning(gpu, tmp_path):
    done = gpu.mpstrain(*training(tmp_path, task="gym:InvertedPendulum-v5"))
    found = summary(tmp_path)
    assert found["runtime_manifest"]["execution"]["collector"] == {
        "actor": {"compiled": False, "cuda_graph": True, "fallback": None},
        "task": {"compiled": False, "cuda_graph": False, "fallback": "The task's `capturable` is False."},
    }
    assert "the task will run eagerly, with no CUDA graph" in done.stderr
    assert (found["warnings"], is_clean(tmp_path)) == ([], True)


@pytest.mark.parametrize(("task", "algorithm"), [("g1_walk_flat", "fastsac"), ("g1_motion_tracking", "fastsac")])
def test_the_g1_compiles_in_silence_and_an_iteration_is_a_few_launches(null_gpu, tmp_path, task, algorithm):
    null_gpu.start()
    report = tmp_path / "report"
    keys = MPS | {"algo.max_iterations": 10**7, "algo.replay_buffer_n": 16, "training.log_dir": tmp_path / "run"}
    words = "train", f"--task={task}", f"--algo={algorithm}", f"--report-file={report}", "training.threads=2"
    trainer = null_gpu.started(*words, *(f"{key}={value}" for key, value in keys.items()), stderr=subprocess.PIPE)

    def iteration():
        assert trainer.poll() is None, trainer.stderr.read()
        return last_report(report).get("progress", {}).get("iteration", 0)

    def graph_launches():
        return counts.read(null_gpu.state)["graph_launches"]

    # The warm-up before a capture is eager, so the count starts well after it.
    wait_until(lambda: iteration() > 100, "training", timeout=900)
    # The trainer also asks the daemon through a short-lived child, whereas compile workers would stay.
    descendants = functools.partial(psutil.Process(trainer.pid).children, recursive=True)
    wait_until(lambda: len(descendants()) == 1, "the collector alone, with no compile workers", timeout=10)
    graphs = 4
    before = counts.read(null_gpu.state)
    wait_until(lambda: graph_launches() > before["graph_launches"] + 200 * graphs, "two hundred iterations")
    used = counts.read(null_gpu.state) - before
    trainer.terminate()
    said = trainer.communicate()[1]

    found = summary(tmp_path / "run")
    execution, values = (
        found["runtime_manifest"]["execution"],
        records.read_config(tmp_path / "run").values,
    )
    assert all(part["compiled"] and part["cuda_graph"] for part in (execution, *execution["collector"].values()))
    assert [line for line in said.splitlines() if not line.startswith((*OUR_LINES, "stopped."))] == []
    assert (
        found["runtime_manifest"]["replay_ingress"]["pipeline"] == values["training.replay_pipeline"] == "gpu_resident"
    )
    iterations, row_bytes = used["graph_launches"] / graphs, 4 * {"g1_walk_flat": 654, "g1_motion_tracking": 1222}[task]
    assert used["launches"] / iterations < 20
    assert used["uploaded_bytes"] / iterations < values["algo.num_envs"] * row_bytes + 2 * 2**20


LEAVES_A_PROCESS = """
import subprocess, sys
from mpstrain.tasks.pendulum import Pendulum
def task(context):
    script = "from mpstrain.cuda import libcuda; import time; libcuda.open_context(0); time.sleep(100)"
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL) | {"start_new_session": True}
    open("left", "w").write(str(subprocess.Popen([sys.executable, "-c", script], **quiet).pid))
    return Pendulum(context)
"""


def test_the_sharing_benchmark_refuses_a_run_that_leaves_a_process_on_the_gpu(gpu, tmp_path):
    (tmp_path / "own.py").write_text(LEAVES_A_PROCESS)
    words = "bench", "sharing", "--task=own:task", "--iterations=2", "--last=1", "algo.algo_params.use_compile=false"
    done = gpu.mpstrain(*words, "algo.learning_starts=1", cwd=tmp_path, code=None)
    os.kill(left := int((tmp_path / "left").read_text()), signal.SIGKILL)
    assert done.returncode == 1
    assert f"BenchmarkInvalid: after the default run, the processes [{left}] are on" in done.stderr
