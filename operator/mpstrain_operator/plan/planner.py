"""Applies the policies to one run, in order. This is the one place that knows that order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.objects import is_being_deleted, uid_of
from mpstrain_operator.plan import (
    cleanup,
    creation,
    ending,
    job_sync,
    node_loss,
    ownership,
    premises,
    replacement,
    running,
    start_deadline,
    storage,
    succession,
    suspension,
    usage,
    waiting,
)
from mpstrain_operator.plan.actions import Action, DeleteJob, DeletePod
from mpstrain_operator.plan.active import ActiveRun, PhaseChoice
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause, Observed, Plan
from mpstrain_operator.settings import Settings

Answer = TypeVar("Answer")
# A policy returns None when it does not apply. In each list below, the first policy that applies decides.
Policy = Callable[[Draft, ActiveRun], Answer | None]

PHASE_POLICIES: Sequence[Policy[PhaseChoice]] = (
    suspension.suspended_by_user,
    suspension.queued_by_kueue,
    suspension.held_by_another,
    node_loss.node_is_lost,
    running.trainer_has_started,
    running.job_is_finishing,
    storage.waiting_for_claim,
    waiting.waiting_for_trainer,
    waiting.waiting_for_pod,
)
ACTION_POLICIES: Sequence[Policy[Action]] = (
    start_deadline.fail_if_missed,
    replacement.replace_lingering_pod,
    replacement.replace_pod_without_daemon,
    job_sync.patch_job_to_match_spec,
)


def plan(observed: Observed, settings: Settings, now: datetime) -> Plan:
    """Returns the status that the run should have, and at most one action to take once that status is stored."""
    if is_being_deleted(observed.resource):
        return Plan(observed.status)
    observed = premises.completed(observed, settings)
    result = _plan_run(observed, settings, now)
    return replace(result, action=result.action or ownership.delete_stray_job(observed))


def _plan_run(observed: Observed, settings: Settings, now: datetime) -> Plan:
    resource = observed.resource
    draft = Draft(observed.status, resource["metadata"]["generation"], now)
    job = ownership.own_job(observed)
    if draft.status.final:
        return cleanup.plan_after_end(draft.finish(), resource, job, now)
    draft.update(resource_uid=uid_of(resource))
    if draft.status.job is None:
        if job is None:
            return creation.plan_without_job(draft, observed, settings)
        ownership.record_job(draft, resource, job)

    pods = succession.own_pods(draft, observed)
    pod = succession.follow_pods(draft, observed, pods)
    ending.end_if_over(draft, job, pod)
    ending.count_retries(draft, job, pod)
    usage.count_gpu_time(draft, pods)
    if draft.status.final or job is None:
        return cleanup.plan_after_end(draft.finish(), resource, job, now)

    unfinished_pod = pod if pod and not pod.finished else None
    return _plan_active(draft, ActiveRun(observed, job, unfinished_pod))


def _plan_active(draft: Draft, run: ActiveRun) -> Plan:
    suspension.set_suspended_condition(draft, run)
    suspension.check_queue_label(draft, run)
    storage.check_claim(draft, run)

    choice = _first_answer(PHASE_POLICIES, draft, run)
    assert choice is not None, "the last phase policy always applies"
    is_running = choice.phase == Phase.RUNNING
    draft.set_condition(
        ConditionType.STARTED, is_running, *(Cause(Reason.TRAINER_STARTED) if is_running else choice.cause)
    )
    draft.set_phase(choice.phase, choice.cause)

    action = _first_answer(ACTION_POLICIES, draft, run)
    match action:
        case DeleteJob():
            # The run has failed to start, and the warnings may still improve the message that says why.
            return Plan(draft.finish(), action, waiting_on=choice.waiting_on)
        case DeletePod():
            # Nothing more is asked of this pod, and its deletion brings the next pass.
            return Plan(draft.finish(), action)
        case _:
            return Plan(
                draft.finish(),
                action,
                waiting_on=choice.waiting_on,
                doubted_node=node_loss.doubted_node(run.pod, draft.now),
                report_address=run.pod.report_address if run.pod else None,
                wake_at=_next_change(draft, run),
            )


def _next_change(draft: Draft, run: ActiveRun) -> datetime | None:
    times = (
        start_deadline.deadline_with_job(draft, run),
        replacement.linger_deadline(run.pod),
        node_loss.next_look(run.pod, draft.now),
        usage.next_count(draft),
    )
    return min(filter(None, times), default=None)


def _first_answer(policies: Sequence[Policy[Answer]], draft: Draft, run: ActiveRun) -> Answer | None:
    return next((answer for policy in policies if (answer := policy(draft, run)) is not None), None)
