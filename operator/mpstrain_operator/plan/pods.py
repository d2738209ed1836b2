"""Reads a pod for the policies: how far it got, and what its containers left behind when they ended.

A user's own code can write those termination messages, so they are limited in size and parsed strictly.
"""

from datetime import datetime
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from mpstrain.api.errors import ExitCode, Reason
from mpstrain.api.packs import unfold
from mpstrain.api.report import DaemonFailure, Report, saved_iteration
from mpstrain_operator.objects import GONE, Object, created_at, is_being_deleted, true_condition, uid_of
from mpstrain_operator.plan.model import Cause

MAX_REPORT_BYTES = 4096
# After the trainer exits with one of these, the Job makes no other pod.
FINAL_EXIT_CODES = (ExitCode.COMPLETED, ExitCode.BAD_INPUT, ExitCode.PROBE_REFUSED)

Message = TypeVar("Message", bound=BaseModel)


class Pod:
    """Gives a read-only view of one of a run's pods."""

    def __init__(self, pod: Object) -> None:
        self.object = pod
        self.status: Object = pod.get("status", {})
        self.name: str = pod["metadata"]["name"]
        self.uid = uid_of(pod)
        self.created_at = created_at(pod)
        self.node: str | None = pod["spec"].get("nodeName")
        self.gone = GONE in pod
        self.deleting = self.gone or is_being_deleted(pod)
        self.finished = self.gone or self.status.get("phase") in ("Succeeded", "Failed")
        listed = (*self.status.get("initContainerStatuses", ()), *self.status.get("containerStatuses", ()))
        self.containers: dict[str, Object] = {container["name"]: container for container in listed}
        trainer_state = self.containers.get("trainer", {}).get("state", {})
        # How the trainer's container ended, once it has.
        self.termination: Object | None = trainer_state.get("terminated")
        # The kubelet also marks a container that never ran as terminated, with no start time or with the epoch.
        started = (trainer_state.get("running") or self.termination or {}).get("startedAt")
        self.trainer_started_at = datetime.fromisoformat(started) if started and started > "1971" else None

    @property
    def exit_code(self) -> int | None:
        """The trainer's exit code, if it really ran and has ended."""
        return self.termination["exitCode"] if self.termination and self.trainer_started_at else None

    @property
    def scheduled_at(self) -> datetime | None:
        """When the pod got its node, and with it its GPU."""
        time = (true_condition(self.object, "PodScheduled") or {}).get("lastTransitionTime")
        return (datetime.fromisoformat(time) if time else self.created_at) if self.node else None

    @property
    def ended_at(self) -> datetime | None:
        """The last moment that the status of a pod which has succeeded or failed tells of."""
        if self.status.get("phase") not in ("Succeeded", "Failed"):
            return None
        times = [found.get("state", {}).get("terminated", {}).get("finishedAt") for found in self.containers.values()]
        times += [condition.get("lastTransitionTime") for condition in self.status.get("conditions", ())]
        return max([self.created_at, *map(datetime.fromisoformat, filter(None, times))])

    @property
    def disk_is_full(self) -> bool:
        report = self.report()
        return bool(report and report.error and report.error.disk_full)

    @property
    def was_evicted_in_vain(self) -> bool:
        """Whether it passed its own limit and stopped when told to, with no newer checkpoint than it began from.

        Only the kubelet's eviction for a pod's own limit comes without the condition DisruptionTarget.
        """
        stopped = self.exit_code in (ExitCode.SIGINT, ExitCode.SIGTERM)
        if not (stopped and self.status.get("reason") == "Evicted") or self._disrupted():
            return False
        report = self.report()
        if report is None:
            return True
        trainers = [member.report for member in unfold(report) if not member.is_from_earlier] or [report]
        return all((saved_iteration(own.last_checkpoint) or 0) <= (own.first_iteration or 0) for own in trainers)

    @property
    def report_address(self) -> str | None:
        """The IP address at which the trainer serves its report, for as long as it does."""
        serving = self.containers.get("trainer", {}).get("ready") and not self.termination and not self.finished
        return self.status.get("podIP") if serving else None

    @property
    def lacks_gpu_claim(self) -> bool:
        """Whether the pod asks for a GPU by DRA and its claim has not been made."""
        return bool(self.object["spec"].get("resourceClaims")) and not self.status.get("resourceClaimStatuses")

    def report(self, live_report: bytes | None = None) -> Report | None:
        """Returns the trainer's last report if it has ended, or else the live one. It must name this very pod."""
        report = _parse(Report, self.termination.get("message") if self.termination else live_report)
        return report if report and report.id == self.uid else None

    def daemon_failure(self) -> Cause | None:
        """Returns why there is no MPS daemon, as told by the sidecar or by `mps run`."""
        for name in ("mps", "trainer"):
            container = self.containers.get(name, {})
            # The message moves between these two states as the kubelet restarts a sidecar.
            for termination in (container.get(state, {}).get("terminated") for state in ("state", "lastState")):
                if not termination:
                    continue
                if failure := _parse(DaemonFailure, termination.get("message")):
                    return Cause(failure.reason, failure.message)
                # A sidecar that its startup probe killed can show exit code 0, so any early end of it counts.
                if name == "mps" and not self.trainer_started_at and not self.deleting and not self._disrupted():
                    return Cause(Reason.DAEMON_FAILED, f"the {name} container {_describe(termination)}")
        return None

    def failure(self) -> Cause | None:
        """Returns why this attempt failed. A pod that was drained, preempted or asked to stop has not failed."""
        if self.status.get("reason") == "Evicted" and self.exit_code != ExitCode.COMPLETED:
            return Cause(Reason.EVICTED, f"the kubelet evicted the pod: {self.status.get('message', '').strip()}")
        if self.exit_code in (ExitCode.COMPLETED, ExitCode.SIGINT, ExitCode.SIGTERM) or self._disrupted():
            return None
        if not self.trainer_started_at and (failure := self.daemon_failure()):
            return failure
        if self.termination and self.termination.get("reason") == "OOMKilled":
            return self._out_of_memory()
        if self.termination and (self.trainer_started_at or self.termination.get("reason") == "StartError"):
            return self._trainer_failure(self.termination)
        if self.status.get("phase") == "Failed" and not self.deleting:
            return Cause(Reason.POD_FAILED, f"{self.status.get('reason', 'Failed')}: {self.status.get('message', '')}")
        return None

    def _out_of_memory(self) -> Cause:
        progress = report.progress if (report := self.report()) else None
        when = f"at iteration {progress.iteration} of {progress.total}" if progress else "before it trained"
        advice = "Raise spec.pod.resources.limits.memory, or lower algo.replay_buffer_n."
        return Cause(Reason.OOM_KILLED, f"the trainer ran out of memory {when}. {advice}")

    def _trainer_failure(self, termination: Object) -> Cause:
        report = self.report()
        if report and report.error:
            return Cause(report.error.reason, report.error.message)
        if report:
            # The message is a report and not the tail of the log, so it has no line worth quoting.
            termination = termination | {"message": ""}
        return self.daemon_failure() or Cause(Reason.TRAINER_FAILED, f"the trainer {_describe(termination)}")

    def _disrupted(self) -> bool:
        return true_condition(self.object, "DisruptionTarget") is not None


def _parse(model: type[Message], text: str | bytes | None) -> Message | None:
    try:
        return model.model_validate_json(text, strict=True) if text and len(text) <= MAX_REPORT_BYTES else None
    except ValidationError:
        return None


def _describe(termination: Object) -> str:
    lines = termination.get("message", "").strip().splitlines()
    last_line = f' Its last log line: "{lines[-1][-500:]}"' if lines else ""
    return f"ended with exit code {termination['exitCode']} ({termination.get('reason', 'no reason')}).{last_line}"
