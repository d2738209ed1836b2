"""Two operators at once, killed at random, behind a network that drops replies, while the API server restarts.

Meanwhile runs are deleted, and restored from a backup.
"""

import collections
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpstrain.api.spec import RECORD_ANNOTATION
from tests.cluster import backups
from tests.cluster.lab import FINAL, refused, run, tiny, verdict
from tests.cluster.operators import Operators
from tests.testbed.commands import wait_until

pytestmark = pytest.mark.cluster

SEED = 5


def fifty_runs():
    """Each with the end that it has when nothing goes wrong."""
    runs = [(run(f"probe-{i}", probeOnly=True, ttlSecondsAfterFinished=i % 2 * 3600), "Completed") for i in range(6)]
    runs += [(tiny(f"trains-{i}"), "Completed") for i in range(2)]
    return runs + [(refused(f"refused-{i}", ttlSecondsAfterFinished=i % 2 * 3600), "InvalidConfig") for i in range(42)]


def restore_some(lab, dice, restored):
    """Deletes and restores a finished run and an unfinished one, where there are such, and notes their old selves."""
    recorded = [
        found
        for found in lab.items("cmt")
        if RECORD_ANNOTATION in found["metadata"].get("annotations", {}) and found["metadata"]["name"] not in restored
    ]
    for has_ended in (True, False):
        # A record is written just after its status, and a backup from between the two has the run as unfinished.
        alike = [found for found in recorded if (recorded_phase(found) in FINAL) == has_ended == is_final(found)]
        if alike:
            found = dice.choice(alike)
            restored[found["metadata"]["name"]] = found
            lab.kubectl("delete", "cmt", found["metadata"]["name"])
            backups.restore_run(lab, found, with_status=dice.random() < 0.5)


def recorded_phase(found):
    return json.loads(found["metadata"]["annotations"][RECORD_ANNOTATION])["status"]["phase"]


def is_final(found):
    return found.get("status", {}).get("phase") in FINAL


def test_fifty_runs_each_get_one_job_and_their_fault_free_end(lab, tmp_path):
    dice, runs, restored = random.Random(SEED), fifty_runs(), {}
    dice.shuffle(runs)
    with Operators(lab, tmp_path, drop_chance=0.02, seed=SEED) as operators:
        for wave in range(10):
            operators.keep(2)
            lab.apply(*(document for document, _ in runs[wave * 5 : wave * 5 + 5]))
            time.sleep(dice.uniform(2, 5))
            restore_some(lab, dice, restored)
            if wave in (3, 7):
                lab.cluster.restart_api_server()
            else:
                operators.kill(dice.choice(operators.keep(2)))

        restored_finished = {name for name, found in restored.items() if is_final(found)}
        assert restored_finished and restored.keys() - restored_finished
        # One that had succeeded gets another Job, which reads its claim or probes again.
        restored_failed = {name for name in restored_finished if restored[name]["status"]["phase"] == "Failed"}
        keep_their_jobs = {
            run["metadata"]["name"] for run, _ in runs if run["spec"].get("ttlSecondsAfterFinished") != 0
        }

        def settled():
            operators.keep(2)
            jobs = {job["metadata"]["name"] for job in lab.items("jobs")}
            return all(map(is_final, lab.items("cmt"))) and jobs == keep_their_jobs - restored_failed

        wait_until(settled, "every run to end, and half of the Jobs to expire", 600, 2, operators.logs)
        quiet_from = len(lab.cluster.audit(lab.namespace))
        operators.kill(*operators.running)
        operators.keep_until_ready(2)
        time.sleep(2)

    audit = lab.cluster.audit(lab.namespace)
    ours = [entry for entry in audit[quiet_from:] if entry["user"]["username"].endswith(":mpstrain")]
    assert not [entry for entry in ours if entry["objectRef"]["resource"] != "events"], "a settled run caused a write"
    done = [entry for entry in audit if entry["responseStatus"]["code"] < 300]
    jobs = collections.Counter(
        e["objectRef"]["name"] for e in done if (e["verb"], e["objectRef"]["resource"]) == ("create", "jobs")
    )
    # A killed API server may have stored a Job without logging it.
    assert not {name for name, count in jobs.items() if count > 1} - (restored.keys() - restored_failed)
    history = collections.defaultdict(list)
    for entry in done:
        if entry["objectRef"].get("subresource") == "status" and entry["user"]["username"].endswith(":mpstrain"):
            history[entry["responseObject"]["metadata"]["uid"]].append(entry["responseObject"])
    found = {item["metadata"]["name"]: item for item in lab.items("cmt")}
    for document, reason in runs:
        name = document["metadata"]["name"]
        status = found[name]["status"]
        # Not the number of pods: when the API server dies, Kubernetes itself may make one too many.
        assert status["reason"] == reason, name
        assert verdict(found[name], "MpsValidated")[0] == str(name.startswith("probe"))
        assert (verdict(found[name], "ReplayIntact")[0] == "True") == name.startswith("trains")
        assert ("restoreTime" in status) == (name in restored and not name.startswith("probe"))
        if name in restored and "output" in status:
            assert status["output"]["path"] == restored[name]["status"]["output"]["path"]
        for past in history[found[name]["metadata"]["uid"]]:
            assert past["status"].get("job", status["job"]) == status["job"], "a run had two Jobs"
            assert past["status"]["phase"] not in FINAL or past["status"] == status, "a final state changed"
            if verdict(past, "MpsValidated")[0] == "True":
                assert past["status"]["evidence"]["cudaProcessSharing"]["validated"]


def test_an_operator_whose_watches_hang_goes_on_by_listing_and_then_exits(lab, tmp_path):
    with Operators(lab, tmp_path) as operators:
        (operator,) = operators.keep(1)
        lab.apply(refused("before", suspend=True))
        lab.until("before", phase="Suspended")
        time.sleep(1)
        operators.network.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        lab.apply(refused("after", suspend=True))
        lab.until("after", lambda status: "job" in status)
        assert operator.wait(120) == 1
        assert "WatchStalled" in operators.logs()


def test_an_operator_that_is_stopped_in_the_middle_of_its_work_logs_no_failure(lab, tmp_path):
    """It lists so often that any list that went on after the signal would soon find the watches stalled."""
    with Operators(lab, tmp_path, relist_seconds=1, relayed=False) as operators, ThreadPoolExecutor() as background:
        # Only a watch that has delivered something counts as working.
        lab.apply(refused("first", suspend=True))
        (operator,) = operators.keep_until_ready(1)
        burst = background.submit(lab.apply, *(refused(f"waits-{i}", suspend=True) for i in range(100)))
        wait_until(lambda: "made Job waits-" in operators.logs(), "the burst's first Job", 60, 0.02)
        operator.terminate()
        assert operator.wait(60) == 0
        burst.result()
    assert "this pass failed" not in (tmp_path / "operators.log").read_text()
