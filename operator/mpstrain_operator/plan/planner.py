"""Applies the policies to one run, in order. This is the one place that knows that order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from mpstrain.api.errors import Reason
from mpstrain.api.status import ConditionType, Phase, Status
from mpstrain_operator.objects import is_being_deleted, uid_of
from mpstrain_operator.plan import creation, current_pod, ending, start_deadline, storage, suspension, usage, waiting
from mpstrain_operator.plan.model import Action, Cause, DeleteJob, DeletePod, Observed, Plan
from mpstrain_operator.plan.status_builder import ActiveRun, PhaseChoice, StatusBuilder
from mpstrain_operator.settings import Settings

Answer = TypeVar("Answer")
# A policy returns None when it does not apply. In each list below, the first policy that applies decides.
Policy = Callable[[StatusBuilder, ActiveRun], Answer | None]

PHASE_POLICIES: Sequence[Policy[PhaseChoice]] = (
    suspension.suspended_by_user,
    suspension.queued_by_kueue,
    suspension.held_by_another,
    current_pod.node_is_lost,
    waiting.trainer_has_started,
    waiting.job_is_finishing,
    storage.waiting_for_claim,
    waiting.waiting_for_trainer,
    waiting.waiting_for_pod,
)
ACTION_POLICIES: Sequence[Policy[Action]] = (
    start_deadline.fail_if_missed,
    current_pod.replace_lingering_pod,
    current_pod.replace_pod_without_daemon,
    suspension.patch_job_to_match_spec,
)


def plan(observed: Observed, settings: Settings, now: datetime) -> Plan:
    """Returns the status that the run should have, and at most one action to take once that status is stored."""
    if is_being_deleted(observed.resource):
        return Plan(observed.status)
    observed = creation.with_defaults(observed, settings)
    result = _plan_run(observed, settings, now)
    return replace(result, action=result.action or creation.delete_stray_job(observed))


def _plan_run(observed: Observed, settings: Settings, now: datetime) -> Plan:
    resource = observed.resource
    builder = StatusBuilder(observed.status, resource["metadata"]["generation"], now)
    job = creation.own_job(observed)
    if builder.status.final:
        return ending.plan_after_end(builder.finish(), resource, job, now)
    builder.update(resource_uid=uid_of(resource))
    if builder.status.job is None:
        if job is None:
            return creation.plan_without_job(builder, observed, settings)
        creation.record_job(builder, resource, job)

    pods = current_pod.own_pods(builder, observed)
    pod = current_pod.follow_pods(builder, observed, pods)
    ending.end_if_over(builder, job, pod)
    ending.count_retries(builder, job, pod)
    usage.count_gpu_time(builder, pods)
    if builder.status.final or job is None:
        return ending.plan_after_end(builder.finish(), resource, job, now)

    unfinished_pod = pod if pod and not pod.finished else None
    return _plan_active(builder, ActiveRun(observed, job, unfinished_pod))


def _plan_active(builder: StatusBuilder, run: ActiveRun) -> Plan:
    suspension.set_suspended_condition(builder, run)
    suspension.check_queue_label(builder, run)
    storage.check_claim(builder, run)
    start_deadline.count_wait(builder, run)

    choice = _first_answer(PHASE_POLICIES, builder, run)
    assert choice is not None, "the last phase policy always applies"
    is_running = choice.phase == Phase.RUNNING
    builder.set_condition(
        ConditionType.STARTED, is_running, *(Cause(Reason.TRAINER_STARTED) if is_running else choice.cause)
    )
    builder.set_phase(choice.phase, choice.cause)

    action = _first_answer(ACTION_POLICIES, builder, run)
    match action:
        case DeleteJob():
            # The run has failed to start, and the warnings may still improve the message that says why.
            return Plan(builder.finish(), action, waiting_on=choice.waiting_on)
        case DeletePod():
            # Nothing more is asked of this pod, and its deletion brings the next pass.
            return Plan(builder.finish(), action)
        case _:
            return Plan(
                builder.finish(),
                action,
                waiting_on=choice.waiting_on,
                doubted_node=current_pod.doubted_node(run.pod, builder.now),
                report_address=run.pod.report_address if run.pod else None,
                wake_at=_next_change(builder, run),
            )


def _next_change(builder: StatusBuilder, run: ActiveRun) -> datetime | None:
    times = (
        start_deadline.deadline_with_job(builder, run),
        current_pod.linger_deadline(run.pod),
        current_pod.next_look(run.pod, builder.now),
        usage.next_count(builder),
    )
    return min(filter(None, times), default=None)


def _first_answer(policies: Sequence[Policy[Answer]], builder: StatusBuilder, run: ActiveRun) -> Answer | None:
    return next((answer for policy in policies if (answer := policy(builder, run)) is not None), None)


def needs_live_read(plan: Plan, stored: Status) -> bool:
    """Returns whether the plan takes an action, ends the run, or goes back to an older pod."""
    if plan.status.job is None:
        # Such a status rests on the resource alone, and the status patch is refused if that was out of date.
        return plan.action is not None
    old, new = stored.pod, plan.status.pod
    goes_back = old and new and new.uid != old.uid and new.creation_time <= old.creation_time
    return bool(plan.action or plan.status.final != stored.final or goes_back)
