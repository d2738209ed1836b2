"""The plan for one run. It follows from state alone, so a missed or repeated event changes nothing."""

import json
from datetime import datetime

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, JobRef, LastFailure, Output, Phase, PodRef, Status
from mpstrain_operator.objects import RECORD_ANNOTATION, Object, moment, owned_by, true_condition
from mpstrain_operator.plan import deadlines, ending, evidence, suspension, waiting
from mpstrain_operator.plan.creation import plan_creation
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import GONE, Observed, Plan, Why, Write
from mpstrain_operator.plan.pods import Pod
from mpstrain_operator.plan.succession import ENDS_THE_JOB, in_turn
from mpstrain_operator.settings import Settings


def plan(seen: Observed, stored: Status, settings: Settings, now: datetime) -> Plan:
    run, metadata = seen.run, seen.run["metadata"]
    if "deletionTimestamp" in metadata:
        return Plan(stored)
    job = seen.job if seen.job and owned_by(seen.job, metadata["uid"]) else None
    if job and stored.job and job["metadata"]["uid"] != stored.job.uid:
        job = None
    draft = Draft(stored, metadata["generation"], now)
    if stored.final:
        return deadlines.after_the_end(draft.done(), run, job, now)
    if stored.job is None:
        if job is None:
            return plan_creation(draft, seen, settings)
        _adopt(draft, run, job)

    assert draft.status.job is not None
    pods = [Pod(pod) for pod in seen.pods if owned_by(pod, draft.status.job.uid)]
    pod = _follow_pods(draft, seen, pods)
    failures = job.get("status", {}).get("failed", 0) if job else stored.retries
    ending.decide(draft, job, pod, same_attempt=failures == stored.retries)
    # The failure that ends a run is not retried.
    ended_by_one = job and (true_condition(job, "Failed") or true_condition(job, "FailureTarget"))
    draft.set(retries=max(stored.retries, failures - bool(ended_by_one)))
    if draft.status.final or job is None:
        return deadlines.after_the_end(draft.done(), run, job, now)
    return _go_on(draft, seen, job, pod)


def _adopt(draft: Draft, run: Object, job: Object) -> None:
    record = json.loads(job["metadata"]["annotations"][RECORD_ANNOTATION])
    draft.set(
        job=JobRef(name=job["metadata"]["name"], uid=job["metadata"]["uid"]),
        process_sharing=record["processSharing"],
        allocation=record["allocation"],
        output=record["output"] and Output.model_validate(record["output"]),
    )
    evidence.forget(draft, probe_only=run["spec"].get("probeOnly", False))


def _follow_pods(draft: Draft, seen: Observed, pods: list[Pod]) -> Pod | None:
    """Takes in each pod that is news, and returns the one that the status is now about."""
    newest = None
    for pod in in_turn(pods, draft.status.pod):
        newest, current = pod, draft.status.pod
        if current is None or current.uid != pod.uid:
            draft.set(attempts=draft.status.attempts + 1, pod=None)
            evidence.forget(draft, probe_only=seen.run["spec"].get("probeOnly", False))
        elif current.exit_code is not None and pod.exit_code is None:
            continue  # An older view of it than the one that is stored.
        evidence.absorb(draft, pod, seen.report)
        reference = PodRef(
            name=pod.name, uid=pod.uid, creation_time=pod.created, node=pod.node, exit_code=pod.exit_code
        )
        draft.set(pod=reference, start_time=draft.status.start_time or pod.trainer_started)
        if fault := pod.fault():
            draft.set(last_failure=LastFailure(reason=fault.reason, message=fault.message, pod=pod.name))
    return None if newest is None or (GONE in newest.object and not newest.daemon_failure()) else newest


def _go_on(draft: Draft, seen: Observed, job: Object, pod: Pod | None) -> Plan:
    live = pod if pod and not pod.over else None
    counts = job.get("status", {})
    has_pod = bool(live or counts.get("active") or counts.get("terminating"))
    held = suspension.judge(draft, seen.run, job, has_pod=has_pod)
    explain, wake_at = None, ending.overdue_at(live)
    closing = true_condition(job, "FailureTarget") or (draft.status.pod and draft.status.pod.exit_code in ENDS_THE_JOB)
    if held:
        phase, why = held
    elif (live and live.trainer_started) or (closing and draft.status.start_time):
        phase, why = Phase.RUNNING, Why(Reason.TRAINER_STARTED, "")
    elif live:
        why, ask = waiting.for_trainer(live, seen.warnings)
        phase, explain = Phase.PENDING, live.uid if ask else None
    else:
        why = waiting.for_pod_to_exist(draft.status, seen.warnings)
        phase, explain = Phase.PENDING, job["metadata"]["uid"]
    if why.reason == Reason.IMAGE_UNAVAILABLE == draft.status.reason:
        # The kubelet alternates between two texts, and the first has the cause.
        why = Why(why.reason, draft.status.message or "")
    draft.judge(ConditionType.STARTED, phase == Phase.RUNNING, *why)
    draft.enter(phase, why)

    # The Job's start time is set anew at each resume and each admission.
    waiting_since = not job["spec"].get("suspend") and not true_condition(job, "Suspended") and counts.get("startTime")
    if waiting_since and (due := deadlines.start_due(draft, seen.run, moment(waiting_since))):
        wake_at = due
        if draft.now >= due:
            deadlines.miss_start(draft, seen.run, why)
            return Plan(draft.done(), Write.DELETE_JOB, explain=explain)

    if live and not live.leaving:
        lingers = live.ending and wake_at and draft.now >= wake_at
        if lingers or (live.daemon_failure() and not live.trainer_started):
            # The Job counts that as one failure, and makes the next pod.
            return Plan(draft.done(), Write.DELETE_POD)
    patch = suspension.job_patch(seen.run, job)
    write = Write.PATCH_JOB if patch else None
    return Plan(draft.done(), write, patch, explain, live.address if live else None, wake_at)
