"""A run that has no Job yet."""

from datetime import timedelta

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.spec import AWAITING_CODE, parse_resource
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator import manifests
from mpstrain_operator.objects import moment
from mpstrain_operator.placement import affinity
from mpstrain_operator.plan import deadlines, evidence, waiting
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Observed, Plan, Why, Write
from mpstrain_operator.settings import Settings

_INVALID = (400, 413, 422)
_RETRY = timedelta(seconds=10)


def plan_creation(draft: Draft, seen: Observed, settings: Settings) -> Plan:
    metadata = seen.run["metadata"]
    try:
        spec = parse_resource(seen.run).spec
        draft.set(process_sharing="mps" if spec.uses_mps else "none")
        evidence.forget(draft, probe_only=spec.probe_only)
        affinity(spec)
        if not spec.probe_only:
            spec.checked_request()
    except InputError as error:
        draft.enter(Phase.FAILED, Why(Reason.INVALID_SPEC, error.message))
        return Plan(draft.done())

    write, why = Write.CREATE_JOB, Why(Reason.WAITING_FOR_POD, "the Job is being made")
    if AWAITING_CODE in metadata.get("annotations", {}):
        write, why = Write.CREATE_CLAIM, Why(Reason.WAITING_FOR_CODE, "`kubectl mpstrain submit` is uploading")
        draft.set(output=manifests.output_of(seen.run, spec, settings))
    if seen.job:
        why = Why(Reason.NAME_TAKEN, f"another Job is called {metadata['name']}. Delete it, or rename this run.")
    elif seen.refusal and seen.refusal.code in _INVALID:
        draft.enter(Phase.FAILED, Why(Reason.INVALID_SPEC, seen.refusal.message))
        return Plan(draft.done())
    elif seen.refusal:
        why = waiting.refused(seen.refusal.message, Reason.JOB_REFUSED)

    due = None if spec.suspend else deadlines.start_due(draft, seen.run, moment(metadata["creationTimestamp"]))
    blocked = why.reason != Reason.WAITING_FOR_POD
    if blocked and due and draft.now >= due:
        deadlines.miss_start(draft, seen.run, why)
        return Plan(draft.done())
    draft.judge(ConditionType.STARTED, False, *why)
    draft.enter(Phase.PENDING, why)
    retry = draft.now + _RETRY if seen.job or seen.refusal else None
    wake_at = min(filter(None, (due, retry)), default=None)
    return Plan(draft.done(), None if seen.job or seen.refusal else write, wake_at=wake_at)
