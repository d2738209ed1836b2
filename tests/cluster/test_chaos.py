"""Two operators at once, killed at random, behind a network that drops replies, while the API server restarts."""

import collections
import random
import signal
import time

import pytest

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


def test_fifty_runs_each_get_one_job_and_their_fault_free_end(lab, tmp_path):
    dice, runs = random.Random(SEED), fifty_runs()
    dice.shuffle(runs)
    with Operators(lab, tmp_path, drop_chance=0.02, seed=SEED) as operators:
        for wave in range(10):
            operators.keep(2)
            lab.apply(*(document for document, _ in runs[wave * 5 : wave * 5 + 5]))
            time.sleep(dice.uniform(2, 5))
            if wave in (3, 7):
                lab.cluster.restart_api_server()
            else:
                dice.choice(operators.running).kill()

        def settled():
            operators.keep(2)
            ended = all(found.get("status", {}).get("phase") in FINAL for found in lab.items("cmt"))
            return ended and len(lab.items("jobs")) == 26

        wait_until(settled, "every run to end, and half of the Jobs to expire", 600, 2, operators.logs)
        quiet_from = len(lab.cluster.audit(lab.namespace))
        for process in operators.running:
            process.kill()
            process.wait()
        operators.keep(2)
        operators.wait_until_ready()
        time.sleep(2)

    audit = lab.cluster.audit(lab.namespace)
    ours = [entry for entry in audit[quiet_from:] if entry["user"]["username"].endswith(":mpstrain")]
    assert not [entry for entry in ours if entry["objectRef"]["resource"] != "events"], "a settled run caused a write"
    done = [entry for entry in audit if entry["responseStatus"]["code"] < 300]
    jobs = collections.Counter(
        e["objectRef"]["name"] for e in done if (e["verb"], e["objectRef"]["resource"]) == ("create", "jobs")
    )
    # A killed API server may have stored a Job without logging it.
    assert max(jobs.values()) == 1
    history = collections.defaultdict(list)
    for entry in done:
        if entry["objectRef"]["resource"] == "cudampstrainings":
            history[entry["objectRef"]["name"]].append(entry["responseObject"])
    found = {item["metadata"]["name"]: item for item in lab.items("cmt")}
    for document, reason in runs:
        name = document["metadata"]["name"]
        status = found[name]["status"]
        # Not the number of pods: when the API server dies, Kubernetes itself may make one too many.
        assert status["reason"] == reason, name
        assert verdict(found[name], "MpsValidated")[0] == str(name.startswith("probe"))
        assert (verdict(found[name], "ReplayIntact")[0] == "True") == name.startswith("trains")
        for past in history[name]:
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
