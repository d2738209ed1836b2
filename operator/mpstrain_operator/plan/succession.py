"""Which of a Job's pods speaks for the run.

Mostly the newest. But after losing touch with the API server, Kubernetes can make a second pod beside the first,
and then delete either one.
"""

from mpstrain.contract.report.errors import ExitCode
from mpstrain.contract.resource.status import PodRef
from mpstrain_operator.plan.pods import Pod

ENDS_THE_JOB = (ExitCode.COMPLETED, ExitCode.BAD_INPUT, ExitCode.PROBE_REFUSED)


def in_turn(pods: list[Pod], known: PodRef | None) -> list[Pod]:
    """The status's own pod, those that came and went after it, and last the one that counts now."""
    ordered = sorted(pods, key=lambda pod: (pod.created, pod.uid))
    own = [pod for pod in ordered if known and pod.uid == known.uid]
    others = [pod for pod in ordered if pod not in own]
    later = [pod for pod in others if not known or pod.created > known.creation_time]
    alive = [pod for pod in (*own, *others) if not pod.over and not pod.leaving]
    decisive = [pod for pod in (*own, *reversed(others)) if pod.exit_code in ENDS_THE_JOB]
    if not alive and known and known.exit_code in ENDS_THE_JOB:
        return own
    if not (chosen := next(iter(alive + decisive), None)):
        return own + later
    if chosen in own:
        return own
    return [*own, *(pod for pod in later if pod.created < chosen.created), chosen]
