"""The parts of `retry`, `logs`, `tensorboard` and `suspend` that need no cluster."""

import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils.quantity import parse_quantity as kubernetes_parse

from kubectl_mpstrain import follow, remote, resume
from kubectl_mpstrain.follow import show_logs
from kubectl_mpstrain.helper import few_resources
from kubectl_mpstrain.locate import Run
from kubectl_mpstrain.resume import set_suspended
from kubectl_mpstrain.watch import watch
from mpstrain.api.errors import InputError
from mpstrain.api.schema import parse_quantity
from mpstrain.api.spec import QUEUE_LABEL, RECORD_ANNOTATION, SWEEP_LABEL
from mpstrain.api.status import Status
from tests.operator.world import with_job


def ended(code, **ending):
    world = with_job({SWEEP_LABEL: "study"}, backoffLimit=0, iterations=9 if code == 0 else 99)
    world.change_spec(code={"sha256": "a" * 64})
    world.attempt(code, **ending)
    return world.resource


@given(st.from_regex(r"[0-9]{1,6}(\.[0-9]{1,3})?([KMGTPE]i|[numkMGTPE]|[eE][0-9])?", fullmatch=True))
def test_a_quantity_means_what_it_means_to_kubernetes(text):
    assert parse_quantity(text) == kubernetes_parse(text)


def test_the_helper_asks_for_what_every_limit_range_allows():
    rules = [
        {"min": {"cpu": "2", "memory": "1Mi"}},
        {"max": {"memory": "0.25Gi"}, "maxLimitRequestRatio": {"memory": "2"}},
    ]
    assert few_resources(rules) == {part: {"cpu": "2", "memory": "0.25Gi"} for part in ("requests", "limits")}


def test_a_retry_is_a_new_run_of_the_same_sweep_on_the_same_claim():
    new = resume.successor(ended(1), {"pod.resources.limits.memory": "32Gi"})
    spec, metadata = new["spec"], new["metadata"]
    assert (spec["storage"]["claimName"], spec["initFrom"]) == (
        "run-1a2b3c4d",
        {"path": "run-1a2b3c4d", "weightsOnly": False},
    )
    assert (spec["code"]["sha256"], spec["pod"]["resources"]["limits"]) == ("a" * 64, {"memory": "32Gi"})
    assert (metadata["labels"][SWEEP_LABEL], RECORD_ANNOTATION in metadata["annotations"]) == ("study", False)


def test_a_run_with_no_checkpoint_is_retried_from_where_it_began():
    assert "initFrom" not in resume.successor(ended(1, last_checkpoint=None), {})["spec"]


def test_retry_refuses_a_live_run_and_a_finished_one_that_is_given_no_more_to_do():
    with pytest.raises(InputError, match="has not ended"):
        resume.successor(with_job().resource, {})
    with pytest.raises(InputError, match="iterations=18"):
        resume.successor(ended(0), {})
    assert resume.successor(ended(0), {"algo.max_iterations": "18"})["spec"]["iterations"] == 18


def test_a_sweeps_failed_run_is_retried_only_once():
    failed, finished = ended(1), ended(0)
    assert resume.worth_retrying([failed, finished], finished_too=False) == [failed]
    with pytest.raises(InputError, match="none of those"):
        resume.worth_retrying([failed, resume.successor(failed, {})], finished_too=False)


@pytest.fixture
def claim(tmp_path, monkeypatch):
    """A run directory that is read by the real `remote`, in a process of this machine in place of a pod."""
    monkeypatch.setattr(follow, "RUNS_DIR", tmp_path)
    monkeypatch.setattr(follow, "in_trainer", lambda *_: [sys.executable, "-I", remote.__file__])
    (tmp_path / "run-1a2b3c4d").mkdir()
    return tmp_path / "run-1a2b3c4d"


def test_a_tail_gives_each_byte_once_and_starts_over_with_a_file_that_was_begun_anew(claim):
    following, log = follow.Tail(None, Run.of(ended(1)), "*.log"), claim / "a.log"
    (claim / "odd\\name.log").write_text("not plain")
    for content, expected in (
        (b"one", [(0, b"one")]),
        (b"one", []),
        (b"one, two", [(3, b", two")]),
        (b"x", [(0, b"x")]),
    ):
        log.write_bytes(content)
        assert [addition[1:] for addition in following.read()] == expected


def test_logs_shows_the_earlier_part_first_and_no_control_character(claim, capsys):
    (claim / "mpstrain.log.1").write_text("first\n")
    (claim / "mpstrain.log").write_text("\x1b[2Jsecond\n")
    assert show_logs(None, [Run.of(ended(1))], follow=False)
    assert capsys.readouterr().out == "first\n[2Jsecond\n"


@pytest.mark.parametrize("queued", [False, True])
def test_one_call_suspends_the_workloads_of_queued_runs_or_the_specs_of_others(queued):
    names, labels, calls = [f"run-{index}" for index in range(100)], {QUEUE_LABEL: "robots"} if queued else {}, []
    jobs = [{"metadata": {"name": name, "uid": f"uid-{name}", "labels": labels}} for name in (*names, "another")]

    def get(kind, selector):
        uids = selector.partition("(")[2].rstrip(")").split(",")
        workloads = [{"metadata": {"name": uid, "labels": {"kueue.x-k8s.io/job-uid": uid}}} for uid in uids]
        return jobs if kind == "jobs" else workloads

    runs = [Run(name, {}, Status()) for name in names] + [Run.of(ended(0))]
    stand_in = SimpleNamespace(get=get, run=lambda *words: calls.append(words))
    assert set_suspended(stand_in, runs, suspended=True) == names
    ((_, kind, *patched, _, patch),) = calls
    assert (kind.partition(".")[0], patched, json.loads(patch.removeprefix("--patch="))["spec"]) == (
        ("workloads", [f"uid-{name}" for name in names], {"active": False})
        if queued
        else ("cudampstrainings", names, {"suspend": True})
    )


@pytest.mark.parametrize(("first", "last", "is_retry"), [(1, 0, True), (0, 1, True), (1, 0, False)])
def test_watch_judges_a_run_by_its_last_retry_and_not_by_one_that_merely_starts_from_it(first, last, is_retry):
    earlier = ended(first)
    later = resume.successor(earlier, {"iterations": "100"}) | {"status": ended(last)["status"]}
    later["status"]["output"]["path"] = "later"
    if not is_retry:
        later["metadata"]["name"] = "tuned-1a2b3c"
    stand_in = SimpleNamespace(get=lambda *_, **__: [earlier, later])
    assert watch(stand_in, [], "a=b") is (is_retry and last == 0)


def test_watch_prints_a_long_cause_whole_and_calls_a_return_a_return(capsys):
    failed, passed = ended(1), ended(0)
    failed["status"]["message"] = cause = "0/9 nodes are available: " + "1 had a taint, " * 8 + "1 had no GPU."
    passed["status"]["evaluation"] = {"meanReturn": -126.7, "stdReturn": 1, "meanLength": 200, "episodes": 32}
    for run in (failed, passed):
        watch(SimpleNamespace(get=lambda *_, run=run, **__: [run]), [], "a=b")
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith(cause)
    assert second.endswith("evaluation return -126.7")
