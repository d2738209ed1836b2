"""Several members in one pod."""

import json

import pytest

from tests.cluster.lab import needs_dra, tiny, verdict
from tests.programs import summary

pytestmark = pytest.mark.cluster

EAGER = {"algo.algo_params.use_compile": False}
# The simulated driver then keeps the second member's processes away from the daemon, as a misconfigured one would.
SECOND_BYPASSES_MPS = """
import os, sys
if "member" in sys.orig_argv:
    from mpstrain.training.member import PackReporter

    def wait_for_request(link, receive=PackReporter.wait_for_request):
        request = receive(link)
        if request.overrides["training.log_dir"].endswith("/stray"):
            os.environ["SIMULATED_FAULTS"] = "bypasses-mps"
        return request

    PackReporter.wait_for_request = wait_for_request
"""


def seeds(*numbers):
    return [{"name": f"seed-{seed}", "seed": seed} for seed in numbers]


def assert_all_proven(found):
    status = found["status"]
    clients = {member[role] for member in status["members"] for role in ("learnerPid", "collectorPid")}
    assert len(clients) == 2 * len(found["spec"]["members"])
    assert {verdict(found, kind)[0] for kind in ("MpsValidated", "ReplayIntact")} == {"True"}
    return status


def test_three_members_train_on_one_gpu_and_the_plugin_knows_them(lab, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(tiny("pack", EAGER, device="cuda")))
    name = lab.plugin("submit", "-f", tmp_path / "run.json", "--sweep=seed=1,2,3", "--pack=3").stdout.strip()
    assert f"{name}/seed-3  25/25  Succeeded" in lab.plugin("watch", name).stdout
    found = lab.get("cmt", name)
    status = assert_all_proven(found)
    for member in status["members"]:
        own = summary(lab.cluster.results(found) / member["name"])
        sharing = own["runtime_manifest"]["cuda_process_sharing"]
        assert (sharing["learner_pid"], own["policy_sha256"]) == (member["learnerPid"], member["policySha256"])
        assert sharing["server_pid"] == status["evidence"]["cudaProcessSharing"]["serverPid"]
    assert status["progress"]["summary"] == "75/75"

    (tmp_path / "run.json").write_text(json.dumps(tiny("tuned", iterations=30)))
    tuned = lab.plugin("submit", "-f", tmp_path / "run.json", f"--from={name}/seed-2", "--whole-state").stdout.strip()
    assert "[seed-2] " in lab.plugin("logs", name).stdout
    lab.plugin("fetch", name, "--member=seed-2", "-o", tmp_path / "runs")
    assert [path.parent.name for path in tmp_path.glob("runs/*/*/run_summary.json")] == ["seed-2"]
    assert summary(lab.cluster.results(lab.until(tuned, phase="Succeeded")))["resumed_from_iteration"] == 25


@needs_dra
def test_with_the_device_plugin_a_member_that_is_not_attached_names_itself_and_the_other_finishes(lab, without_dra):
    members = [{"name": "good"}, {"name": "stray"}]
    lab.apply(tiny("pack", EAGER, device="cuda", members=members, pod=lab.module("sitecustomize", SECOND_BYPASSES_MPS)))
    found = lab.until("pack", phase="Failed", reason="NotAttached")
    status = found["status"]
    assert (status["allocation"], verdict(found, "MpsValidated")) == ("devicePlugin", ("False", "NotAttached"))
    assert status["message"].startswith("member stray: ")
    assert [(member["phase"], "learnerPid" in member) for member in status["members"]] == [
        ("Succeeded", True),
        ("Failed", False),
    ]


def test_members_share_a_daemon_in_their_own_container(reinstalled, lab):
    reinstalled.install("gpu.allocation=inContainer")
    lab.apply(tiny("pack", EAGER, device="cuda", members=seeds(1, 2)))
    assert assert_all_proven(lab.until("pack", phase="Succeeded"))["allocation"] == "inContainer"


def test_on_the_cpu_a_finished_member_stays_so_across_an_eviction_and_the_other_learns_what_it_would_alone(lab):
    one_thread = {"training.threads": 1}
    members = [{"name": "short"}, {"name": "long", "seed": 2, "iterations": 3000}]
    lab.apply(tiny("pack", one_thread, members=members, backoffLimit=0))

    def only_one_is_left(status):
        return [member["phase"] for member in status["members"]] == ["Succeeded", "Running"] and status.get("progress")

    running = lab.until("pack", only_one_is_left)
    lab.evict(running["status"]["pod"]["name"])
    lab.apply(tiny("alone", one_thread, seed=2, iterations=3000))
    alone, pack = (lab.until(name, phase="Succeeded") for name in ("alone", "pack"))
    assert (pack["status"]["attempts"], verdict(pack, "ReplayIntact")[0]) == (2, "True")
    assert pack["status"]["members"][1]["policySha256"] == alone["status"]["output"]["policySha256"]
    resumed = [summary(lab.cluster.results(pack) / name)["resumed_from_iteration"] for name in ("short", "long")]
    assert (resumed[0], 0 < resumed[1] < 3000) == (None, True)
