"""Decides when a run is in the phase Running."""

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.objects import true_condition
from mpstrain_operator.plan.active import ActiveRun, PhaseChoice
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause
from mpstrain_operator.plan.pods import FINAL_EXIT_CODES

_RUNNING = PhaseChoice(Phase.RUNNING, Cause(Reason.TRAINER_STARTED))


def trainer_has_started(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies from the start of the trainer's container until its pod has finished."""
    if not (run.pod and run.pod.trainer_started_at):
        return None
    # A warning takes the place of the usual reason, so that `kubectl get` shows it.
    warning = draft.warning(ConditionType.STORAGE_INTACT) or draft.warning(ConditionType.QUEUE_LABEL_APPLIED)
    return PhaseChoice(Phase.RUNNING, warning) if warning else _RUNNING


def job_is_finishing(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies between the last pod's end and the Job's, when Pending would wrongly promise another pod."""
    last_pod = draft.status.pod
    no_more_pods = true_condition(run.job, "FailureTarget") or (last_pod and last_pod.exit_code in FINAL_EXIT_CODES)
    return _RUNNING if no_more_pods and draft.status.start_time else None
