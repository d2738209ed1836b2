"""A cluster with one run, in which a test plays the user, the kubelet and the Job controller around a real operator.

The cluster tests check that real objects have the shapes that are written here.
"""

import asyncio
import copy
import weakref
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import yaml

from mpstrain.api import packs
from mpstrain.api.report import DaemonFailure, Report, encode
from mpstrain.api.spec import API_VERSION, KIND, PLURAL, RUN_LABEL, parse_resource
from mpstrain.api.status import Status
from mpstrain_operator.manifests import workload as manifests
from mpstrain_operator.manifests.placement import GpuAccess
from mpstrain_operator.objects import Key
from mpstrain_operator.settings import Settings
from tests.operator.api_stand_in import Request, StandInApiServer
from tests.operator.harness import Operator
from tests.operator.virtual_time import VirtualTimeLoop
from tests.testbed.cache import REPOSITORY

KEY = Key("lab", "run")
CREATE_JOB, PATCH_JOB, DELETE_JOB = (Request(method, "jobs") for method in ("POST", "PATCH", "DELETE"))
DELETE_POD = Request("DELETE", "pods")
PATCH_STATUS, PATCH_RECORD = Request("PATCH", f"{PLURAL}/status"), Request("PATCH", PLURAL)

_VALUES = yaml.safe_load((REPOSITORY / "charts/mpstrain/values.yaml").read_text())
SETTINGS = Settings.model_validate(
    {name: _VALUES["operator"][name] for name in ("namespaces", "workers", "progressSeconds", "relistSeconds")}
    | {"ledger": "system/usage"}
    | {name: _VALUES[name] for name in ("gpu", "runDefaults")}
    | {"platform": _VALUES["platform"] | {"assignedUserIds": False}}
    | {"images": {"trainer": "trainer-image", "mps": "mps-image", "pullPolicy": "Never"}}
)
SIDECAR_FAILURE = encode(
    DaemonFailure(kind="daemon-failure", version=1, reason="ServerUnavailable", message="no device")
).decode()


def full_report(uid, **changes):
    checks = dict.fromkeys(("topology", "gpu", "daemon", "context", "attribute", "clients"), "passed")
    sharing = {
        "configured": "mps",
        "effective": "mps",
        "validated": True,
        "checks": checks,
        "control_pipe": "/mps/pipe/control",
    }
    sharing |= {
        "learner_gpu_uuid": "A" * 32,
        "collector_gpu_uuid": "A" * 32,
        "server_pid": 7,
        "learner_pid": 8,
        "collector_pid": 9,
    }
    replay = {
        "pipeline": "gpu_resident",
        "published_sequence": 9,
        "release_sequence": 9,
        "occupancy": 0,
        "dropped_batches": 0,
        "early_returns": 0,
    }
    document = {
        "kind": "report",
        "version": 1,
        "id": uid,
        "state": "completed",
        "progress": {"iteration": 9, "total": 9, "env_steps": 90, "steps_per_second": 5.0, "mean_return": -1.5},
        "cuda_process_sharing": sharing,
        "replay_ingress": replay,
        "shutdown": {"classification": "normal_completion"},
        "last_checkpoint": "checkpoints/iteration-000000009",
        "policy_sha256": "f" * 64,
        "evaluation": {"episodes": 10, "mean_return": 1.0, "std_return": 0.5, "mean_length": 9.0},
    }
    for name, change in changes.items():
        document[name] = document.get(name, {}) | change if isinstance(change, dict) else change
    return Report.model_validate(document)


def pack_report(uid, changes_by_name):
    """A member's changes may have `earlier`, for one that an earlier pod finished."""
    members = []
    for index, (name, changes) in enumerate(changes_by_name.items()):
        changes = dict(changes)
        earlier = changes.pop("earlier", False)
        sharing = changes.get("cuda_process_sharing", {})
        if sharing is not None:
            changes["cuda_process_sharing"] = {"learner_pid": 10 + 2 * index, "collector_pid": 11 + 2 * index} | sharing
        members.append(packs.MemberReport(name, full_report(uid, **changes), earlier))
    reports = [member.report for member in members]
    ending = {
        "error": next((report.error for report in reports if report.error), None),
        "shutdown": next((report.shutdown for report in reports if report.shutdown), None),
    }
    return Report(kind="report", version=1, id=uid, state=reports[0].state, **packs.fold(members), **ending)


def resource(labels=None, **spec):
    metadata = {"name": "run", "namespace": "lab", "uid": "1a2b3c4d-0", "generation": 1, "labels": labels or {}}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": {"task": "pendulum"} | spec}


def workload(document, allocation="dra", settings=SETTINGS):
    return manifests.workload(
        document, parse_resource(document).spec, settings, GpuAccess(allocation, "nvidia", env_file="quoted.env")
    )


def _only_object(plural):
    """An attribute for the server's one object of a kind, which is None if there is none."""

    def replace(world, item):
        world.server.objects[plural] = [item] if item else []

    return property(lambda world: next(iter(world.server.objects[plural]), None), replace)


class Pass(NamedTuple):
    """What one pass of the reconciler did."""

    requests: list[Request]
    requeue_after: float | None

    @property
    def write(self):
        """The pass's write to the Job or a pod, of which there is at most one."""
        writes = [r for r in self.requests if r.method != "GET" and r.plural in ("jobs", "pods")]
        assert len(writes) <= 1
        return writes[0] if writes else None


class World:
    def __init__(self, labels=None, settings=SETTINGS, **spec):
        self._settings = settings
        # The clocks hold no reference to the world, so that its loop is closed as soon as a test lets go of it.
        self._loop = loop = VirtualTimeLoop()
        self._clock = clock = lambda: datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=loop.time())
        weakref.finalize(self, loop.close)
        self.server = StandInApiServer(lambda: clock().replace(microsecond=0).isoformat())
        self.server.objects["deviceclasses"] = [{"metadata": {"name": SETTINGS.gpu.device_class_name, "uid": "gpus"}}]
        self.resource = resource(labels, **spec)
        self.resource["metadata"]["creationTimestamp"] = self.stamp()
        self.pods_made = self.restores = 0
        self.operator = self.new_operator()

    def new_operator(self):
        return Operator(self.server, self._loop, self._settings, self._clock)

    def stamp(self):
        return self._clock().replace(microsecond=0).isoformat()

    def wait(self, seconds):
        self._loop.run_until_complete(asyncio.sleep(seconds))

    def reconcile(self, report=None, *, lagging=False):
        """Makes one pass of the real reconciler. Unless it is `lagging`, its cache has had every event."""
        if not lagging:
            self.operator.receive_events()
        self.operator.reports.report = report
        self.server.requests.clear()
        requeue_after = self.operator.reconcile(KEY)
        return Pass(list(self.server.requests), requeue_after)

    resource = _only_object(PLURAL)
    job = _only_object("jobs")
    claim = _only_object("persistentvolumeclaims")

    @property
    def pods(self):
        return self.server.objects["pods"]

    @property
    def status(self):
        return Status.model_validate(self.resource.get("status", {}))

    @property
    def jobs_made(self):
        return self.server.created["jobs"]

    def restore(self, *, with_status):
        """Replaces the run by what a backup has kept of it, and returns its old status. Its Job and pods go."""
        old = copy.deepcopy(self.resource)
        self.restores += 1
        identity = {"uid": f"{self.restores:08x}-0", "generation": 1, "creationTimestamp": self.stamp()}
        self.resource = {name: old[name] for name in ("apiVersion", "kind", "spec")} | {
            "metadata": old["metadata"] | identity
        }
        self.job = None
        self.pods.clear()
        if with_status:
            self.resource["status"] = old["status"]
        return old["status"]

    def change_spec(self, **fields):
        self.resource["spec"] |= fields
        self.resource["metadata"]["generation"] += 1

    def warn(self, subject, reason, message):
        """Adds a warning event about a Job or a pod."""
        name = f"warning-{len(self.server.objects['events'])}"
        self.server.objects["events"].append(
            {
                "metadata": {"name": name, "namespace": KEY.namespace, "uid": name, "creationTimestamp": self.stamp()},
                "involvedObject": {"uid": subject["metadata"]["uid"]},
                "type": "Warning",
                "reason": reason,
                "message": message,
            }
        )

    @property
    def pod(self):
        return self.pods[-1]

    def condition(self, kind):
        found = self.status.condition(kind)
        return found.status, found.reason

    def add_pod(self):
        self.wait(1)
        self.pods_made += 1
        name = f"pod-{self.pods_made}"
        owner = {"ownerReferences": [{"uid": self.job["metadata"]["uid"]}], "creationTimestamp": self.stamp()}
        containers = {
            "initContainerStatuses": [{"name": "mps"}],
            "containerStatuses": [{"name": "trainer", "state": {}}],
        }
        self.pods.append(
            {
                "metadata": {"name": name, "namespace": KEY.namespace, "uid": name, "labels": {RUN_LABEL: KEY.name}}
                | owner,
                "spec": {"nodeName": "n"},
                "status": {"phase": "Pending"} | containers,
            }
        )

    def fail_sidecar(self, message=SIDECAR_FAILURE, code=1):
        self.pod["status"]["initContainerStatuses"][0]["lastState"] = {
            "terminated": {"exitCode": code, "message": message}
        }

    def start_trainer(self):
        ready = [{"type": kind, "status": "True"} for kind in ("Ready", "ContainersReady")]
        self.pod["status"] |= {"phase": "Running", "podIP": "10.0.0.1", "conditions": ready}
        self.pod["status"]["initContainerStatuses"][0]["started"] = True
        self.pod["status"]["containerStatuses"][0] |= {"ready": True, "state": {"running": {"startedAt": self.stamp()}}}

    def report(self, members=None, **changes):
        """`changes` apply to a run alone or to each member, and `members` has further changes by name."""
        uid, names = (
            self.pod["metadata"]["uid"],
            [member["name"] for member in self.resource["spec"].get("members", ())],
        )
        if not names:
            return full_report(uid, **changes)
        return pack_report(uid, {name: changes | (members or {}).get(name, {}) for name in names})

    def live_report(self, **changes):
        return encode(self.report(**{"state": "running", "shutdown": None} | changes))

    def end_trainer(self, code=0, message=None, reason="Error", **changes):
        text = encode(self.report(**changes)).decode() if message is None else message
        ending = {
            "exitCode": code,
            "reason": reason,
            "message": text,
            "startedAt": self.stamp(),
            "finishedAt": self.stamp(),
        }
        self.pod["status"]["containerStatuses"][0] |= {"ready": False, "state": {"terminated": ending}}

    def end_pod(self):
        """Ends the pod, and lets the Job answer by its failure policy."""
        code = self.pod["status"]["containerStatuses"][0]["state"].get("terminated", {}).get("exitCode", 137)
        self.pod["status"]["phase"] = "Failed" if code else "Succeeded"
        if self.job is None or code in (130, 143):
            return
        counts = self.job["status"]
        counts["failed"] = counts.get("failed", 0) + bool(code)
        if code in (0, 2, 3) or counts["failed"] > self.job["spec"]["backoffLimit"]:
            counts["conditions"] = [{"type": "Failed" if code else "Complete", "status": "True"}]

    def attempt(self, code=0, **ending):
        self.add_pod()
        self.start_trainer()
        self.end_trainer(code, **ending)
        self.end_pod()
        return self.reconcile()


def with_job(labels=None, **spec):
    world = World(labels, **spec)
    world.reconcile()
    return world
