"""A run with members, as the operator builds it and judges it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.api.errors import InputError
from mpstrain.api.report import Report, encode
from mpstrain.api.spec import parse_resource
from mpstrain_operator.plan import conditions
from mpstrain_operator.plan.pods import MAX_REPORT_BYTES
from tests.operator.world import World, pack_report, resource, with_job, workload

THREE = [{"name": "a"}, {"name": "b", "seed": 2}, {"name": "c", "overrides": {"algo": {"tau": 0.5}}}]
NOT_ATTACHED = {
    "state": "failed",
    "error": {"reason": "NotAttached", "message": "outside MPS"},
    "cuda_process_sharing": {"validated": False, "effective": None, "checks": {"attribute": "failed"}},
}
# Each of these takes away one thing that a member's proof needs.
FLAWS = {
    "no evidence": {"cuda_process_sharing": None},
    "not attached": NOT_ATTACHED,
    "lost": {"error": {"reason": "MpsLost", "message": "it ended"}},
    "split": {"cuda_process_sharing": {"collector_gpu_uuid": "B" * 32}},
    "one process": {"cuda_process_sharing": {"learner_pid": 99, "collector_pid": 99}},
    "unchecked": {"cuda_process_sharing": {"checks": {}}},
}


def over_the_wire(report):
    return Report.model_validate_json(encode(report), strict=True)


def phases(world):
    return [member.phase for member in world.status.members]


@given(
    st.lists(st.sampled_from([None, None, None, *FLAWS]), min_size=1, max_size=8),
    st.lists(st.booleans(), min_size=8, max_size=8),
    st.sampled_from(["all", "all", "one is missing", "one is a stranger"]),
)
def test_nothing_is_true_without_every_members_evidence(flaws, earlier, coverage):
    changes = {f"m{i}": FLAWS.get(flaw, {}) | {"earlier": earlier[i]} for i, flaw in enumerate(flaws)}
    names = {"all": [*changes], "one is missing": [*changes, "x"], "one is a stranger": ["x", *list(changes)[1:]]}
    verdict = conditions.mps_validated(over_the_wire(pack_report("pod", changes)), names[coverage])
    assert (verdict.status == "True") == (coverage == "all" and not any(flaws))


@pytest.mark.parametrize(
    "other",
    [{"server_pid": 70}, {"learner_pid": 10}, dict.fromkeys(("learner_gpu_uuid", "collector_gpu_uuid"), "B" * 32)],
)
def test_members_must_be_distinct_clients_of_one_server_unless_an_earlier_pod_finished_them(other):
    def verdict(earlier):
        report = pack_report("pod", {"a": {}, "b": {"cuda_process_sharing": other, "earlier": earlier}})
        return conditions.mps_validated(over_the_wire(report), ["a", "b"])

    assert verdict(earlier=False)[:2] == ("False", "InconsistentEvidence")
    assert (verdict(earlier=True).status, verdict(earlier=True).message.endswith("earlier pod: b")) == ("True", True)


@pytest.mark.parametrize(
    ("checks", "shown"),
    [
        ({"gpu": "passed", "clients": "unavailable"}, {"gpu": "passed", "clients": "unavailable"}),
        ({"attribute": "failed"}, {"attribute": "failed"}),
        ({}, {}),
    ],
)
def test_a_packs_evidence_has_each_checks_worst_result_among_the_members(checks, shown):
    world = with_job(members=THREE)
    world.attempt(members={"b": {"cuda_process_sharing": {"checks": checks}}})
    assert world.status.evidence.cuda_process_sharing.checks == shown


@given(st.text(min_size=1, max_size=6))
def test_eight_members_with_the_longest_names_and_an_error_each_fit_the_report(text):
    most, pid = 2**31 - 1, 2**22
    progress = {"iteration": most, "total": most, "env_steps": 10**13, "steps_per_second": 12345678.9}
    changes = {
        str(index) * 32: {
            "state": "failed",
            "error": {"reason": "CheckpointUnreadable", "message": text * 1000},
            "progress": progress | {"mean_return": -123456.789, "seconds_left": 10**6},
            "cuda_process_sharing": {
                "server_pid": pid,
                "learner_pid": pid - 1 - index,
                "collector_pid": pid - 9 - index,
            },
            "replay_ingress": {"published_sequence": most, "release_sequence": most},
            "first_iteration": most,
            "last_checkpoint": f"checkpoints/iteration-{most}",
            "evaluation": {"mean_return": -1234.56789012, "std_return": 1 / 3, "mean_length": 999.123456789},
        }
        for index in range(8)
    }
    report = pack_report("u" * 36, changes)
    assert len(encode(report)) <= MAX_REPORT_BYTES
    arrived = over_the_wire(report)
    assert [row._replace(error=row.error[0]) for row in arrived.members] == [
        row._replace(error=row.error[0]) for row in report.members
    ]
    assert conditions.mps_validated(arrived, list(changes)).status == "True"


def test_the_status_has_each_member_and_their_sum():
    world = with_job(members=THREE)
    assert phases(world) == ["Pending"] * 3
    world.attempt()
    status = world.status
    assert (status.phase, phases(world), status.progress.summary) == ("Succeeded", ["Succeeded"] * 3, "27/27")
    assert [(member.learner_pid, member.collector_pid) for member in status.members] == [(10, 11), (12, 13), (14, 15)]
    assert {(member.policy_sha256, member.evaluation.mean_return) for member in status.members} == {("f" * 64, 1.0)}
    assert world.condition("ReplayIntact")[0] == "True"


def test_a_member_that_is_not_attached_or_drops_a_batch_names_itself():
    world = with_job(members=THREE)
    world.attempt(3, members={"b": NOT_ATTACHED, "c": {"replay_ingress": {"dropped_batches": 1}}})
    for kind, reason, name in (("MpsValidated", "NotAttached", "b"), ("ReplayIntact", "BatchesDropped", "c")):
        assert world.condition(kind) == ("False", reason)
        assert world.status.condition(kind).message.startswith(f"member {name}: ")
    assert (world.status.phase, phases(world)) == ("Failed", ["Succeeded", "Failed", "Succeeded"])


def test_a_finished_member_stays_finished_while_the_others_are_suspended_and_tried_again():
    world = with_job(members=THREE)
    world.attempt(143, members={name: {"state": "interrupted"} for name in "bc"})
    world.change_spec(suspend=True)
    for _ in range(2):
        world.reconcile()
    assert phases(world) == ["Succeeded", "Suspended", "Suspended"]
    world.change_spec(suspend=False)
    world.add_pod()
    world.operator.work_until_idle()
    assert (phases(world), world.condition("MpsValidated")[0]) == (["Succeeded", "Pending", "Pending"], "Unknown")
    world.start_trainer()
    world.reconcile(world.live_report(members={"b": {"first_iteration": 0, "last_checkpoint": None}}))
    assert (world.status.reason, world.status.message.startswith("member b had")) == ("ProgressLost", True)


def test_a_run_with_no_members_has_no_trace_of_them():
    world = with_job()
    world.attempt()
    assert "member" not in json.dumps([world.resource, world.job])


def test_each_member_takes_the_spec_and_changes_what_it_names_and_the_defaults_follow_their_number():
    claim, _, job = workload(resource(members=THREE, seed=7, overrides={"algo.tau": 0.1}))
    (trainer,) = job["spec"]["template"]["spec"]["containers"]
    members = [json.loads(word.removeprefix("--member="))["overrides"] for word in trainer["args"][1:-1]]
    assert [(m["algo.seed"], m["algo.tau"]) for m in members] == [("7", "0.1"), ("2", "0.1"), ("7", "0.5")]
    assert trainer["resources"]["requests"] == {"cpu": "6", "memory": "24Gi"}
    assert claim["spec"]["resources"]["requests"]["storage"] == "60Gi"


def test_a_members_typo_is_refused_by_its_name_before_a_gpu_is_taken():
    world = World(members=[{"name": "a"}, {"name": "b", "overrides": {"algo.gama": 0.9}}])
    world.reconcile()
    assert (world.status.reason, world.status.message.startswith("member b: "), world.job) == (
        "InvalidSpec",
        True,
        None,
    )


@pytest.mark.parametrize(
    "members", [[], [{"name": "a"}] * 2, [{"name": f"m{i}"} for i in range(9)], [{"name": "../a"}], [{"seed": 1}]]
)
def test_malformed_members_are_refused(members):
    with pytest.raises(InputError, match="members"):
        parse_resource(resource(members=members))
