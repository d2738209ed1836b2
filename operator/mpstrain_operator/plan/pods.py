"""Reads a pod: how far it got, and what its containers left behind. Their messages are untrusted."""

from datetime import datetime
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from mpstrain.contract.report.errors import ExitCode
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import DaemonFailure, Report
from mpstrain_operator.objects import Object, moment, true_condition
from mpstrain_operator.plan.model import GONE, Why

MAX_REPORT_BYTES = 4096

Message = TypeVar("Message", bound=BaseModel)


class Pod:
    def __init__(self, pod: Object) -> None:
        metadata, self.status = pod["metadata"], pod.get("status", {})
        self.object = pod
        self.name: str = metadata["name"]
        self.uid: str = metadata["uid"]
        self.created: datetime = moment(metadata["creationTimestamp"])
        self.node: str | None = pod["spec"].get("nodeName")
        self.leaving = "deletionTimestamp" in metadata or GONE in pod
        self.over = GONE in pod or self.status.get("phase") in ("Succeeded", "Failed")
        listed = (*self.status.get("initContainerStatuses", ()), *self.status.get("containerStatuses", ()))
        self.containers: dict[str, Object] = {container["name"]: container for container in listed}
        state = self.containers.get("trainer", {}).get("state", {})
        self.ending: Object | None = state.get("terminated")
        # The kubelet also marks a container that never ran as terminated, with no start time.
        began = (state.get("running") or self.ending or {}).get("startedAt")
        self.trainer_started: datetime | None = moment(began) if began and began > "1971" else None

    @property
    def exit_code(self) -> int | None:
        return self.ending["exitCode"] if self.ending and self.trainer_started else None

    @property
    def address(self) -> str | None:
        """Where the trainer serves its report, once it does."""
        serving = self.containers.get("trainer", {}).get("ready") and not self.ending and not self.over
        return self.status.get("podIP") if serving else None

    def report(self, live: bytes | None) -> Report | None:
        found = _parse(Report, self.ending.get("message") if self.ending else live)
        return found if found and found.id == self.uid else None

    def daemon_failure(self) -> Why | None:
        """From the sidecar, the container that pins its GPU, or `mps run` around the trainer."""
        for name in ("gpu", "mps", "trainer"):
            container = self.containers.get(name, {})
            # The message comes and goes between these two as the kubelet restarts a sidecar.
            for ending in (container.get(state, {}).get("terminated") for state in ("state", "lastState")):
                if not ending:
                    continue
                if failure := _parse(DaemonFailure, ending.get("message")):
                    return Why(failure.reason, failure.message)
                # A sidecar that its startup probe killed can show exit 0, so any early end of it counts.
                early = ending["exitCode"] != 0 if name == "gpu" else name == "mps"
                if early and not self.trainer_started and not self.leaving and not self._disrupted():
                    return Why(Reason.DAEMON_FAILED, f"the {name} container {_how(ending)}")
        return None

    def fault(self) -> Why | None:
        """Why this attempt failed. A pod that was asked to stop, and did, has no fault."""
        stopped = self.exit_code in (ExitCode.COMPLETED, ExitCode.SIGINT, ExitCode.SIGTERM)
        if stopped or self._disrupted():
            return None
        if not self.trainer_started and (failure := self.daemon_failure()):
            return failure
        if self.ending and self.ending.get("reason") == "OOMKilled":
            progress = (report := self.report(None)) and report.progress
            when = f"at iteration {progress.iteration} of {progress.total}" if progress else "before it trained"
            fix = "Raise spec.pod.resources.limits.memory, or lower algo.replay_buffer_n."
            return Why(Reason.OOM_KILLED, f"the trainer ran out of memory {when}. {fix}")
        if self.ending and (self.trainer_started or self.ending.get("reason") == "StartError"):
            if (report := self.report(None)) and report.error:
                return Why(report.error.reason, report.error.message)
            said = self.ending | {"message": ""} if report else self.ending
            return self.daemon_failure() or Why(Reason.TRAINER_FAILED, f"the trainer {_how(said)}")
        if self.status.get("phase") == "Failed" and not self.leaving:
            return Why(Reason.POD_FAILED, f"{self.status.get('reason', 'Failed')}: {self.status.get('message', '')}")
        return None

    def _disrupted(self) -> bool:
        return true_condition(self.object, "DisruptionTarget") is not None


def _parse(model: type[Message], text: str | bytes | None) -> Message | None:
    try:
        return model.model_validate_json(text, strict=True) if text and len(text) <= MAX_REPORT_BYTES else None
    except ValidationError:
        return None


def _how(ending: Object) -> str:
    lines = ending.get("message", "").strip().splitlines()
    said = f' Its last log line: "{lines[-1][-500:]}"' if lines else ""
    return f"ended with exit code {ending['exitCode']} ({ending.get('reason', 'no reason')}).{said}"
