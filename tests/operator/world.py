"""A run with its Job and pods as plain objects, for driving `plan` by hand. The cluster tests check the shapes."""

import copy
import json
from datetime import UTC, datetime, timedelta

import yaml

from mpstrain.contract.report.records import DaemonFailure, Report, encode
from mpstrain.contract.resource.spec import API_VERSION, KIND, parse_resource
from mpstrain.contract.resource.status import Status
from mpstrain_operator import manifests
from mpstrain_operator.manifests import GpuAccess
from mpstrain_operator.plan.main import plan
from mpstrain_operator.plan.model import Observed, Write
from mpstrain_operator.settings import Settings
from tests.testbed.cache import REPOSITORY

_VALUES = yaml.safe_load((REPOSITORY / "charts/mpstrain/values.yaml").read_text())
SETTINGS = Settings.model_validate(
    {name: _VALUES["operator"][name] for name in ("namespaces", "workers", "progressSeconds", "relistSeconds")}
    | {name: _VALUES[name] for name in ("gpu", "runDefaults")}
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


def resource(labels=None, **spec):
    metadata = {"name": "run", "namespace": "lab", "uid": "1a2b3c4d-0", "generation": 1, "labels": labels or {}}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": {"task": "pendulum"} | spec}


def workload(run, allocation="dra", settings=SETTINGS):
    return manifests.workload(run, parse_resource(run).spec, settings, GpuAccess(allocation, "nvidia"))


class World:
    def __init__(self, labels=None, **spec):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.run = resource(labels, **spec)
        self.run["metadata"]["creationTimestamp"] = self.stamp()
        self.job, self.pods, self.status = None, [], Status()
        self.jobs_made = self.pods_made = 0

    def stamp(self):
        return self.now.isoformat()

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def plan(self, **more):
        return plan(Observed(self.run, self.job, self.pods, **more), self.status, SETTINGS, self.now)

    def reconcile(self, **more):
        """One pass, with its writes applied as the API server would."""
        decided = self.plan(**more)
        if decided.write == Write.CREATE_JOB:
            self.jobs_made += 1
            self.job = copy.deepcopy(workload(self.run)[-1]) | {"status": {"startTime": self.stamp()}}
            self.job["metadata"] |= {"uid": f"job-{self.jobs_made}", "creationTimestamp": self.stamp()}
            decided = self.plan(**more)
        self.status = Status.model_validate(json.loads(json.dumps(decided.status.manifest())))
        if decided.write == Write.DELETE_JOB:
            self.job = None
        elif decided.write == Write.PATCH_JOB:
            self.job["spec"] |= decided.patch
        elif decided.write == Write.DELETE_POD:
            self.pod["metadata"]["deletionTimestamp"] = self.stamp()
        return decided

    @property
    def pod(self):
        return self.pods[-1]

    def verdict(self, kind):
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
                "metadata": {"name": name, "uid": name} | owner,
                "spec": {"nodeName": "n"},
                "status": {"phase": "Pending"} | containers,
            }
        )

    def fail_sidecar(self, message=SIDECAR_FAILURE, code=1):
        self.pod["status"]["initContainerStatuses"][0]["lastState"] = {
            "terminated": {"exitCode": code, "message": message}
        }

    def start_trainer(self):
        self.pod["status"] |= {"phase": "Running", "podIP": "10.0.0.1"}
        self.pod["status"]["initContainerStatuses"][0]["started"] = True
        self.pod["status"]["containerStatuses"][0] |= {"ready": True, "state": {"running": {"startedAt": self.stamp()}}}

    def live_report(self, **changes):
        return encode(full_report(self.pod["metadata"]["uid"], **{"state": "running", "shutdown": None} | changes))

    def end_trainer(self, code=0, message=None, reason="Error", **changes):
        text = encode(full_report(self.pod["metadata"]["uid"], **changes)).decode() if message is None else message
        ending = {
            "exitCode": code,
            "reason": reason,
            "message": text,
            "startedAt": self.stamp(),
            "finishedAt": self.stamp(),
        }
        self.pod["status"]["containerStatuses"][0] |= {"ready": False, "state": {"terminated": ending}}

    def end_pod(self):
        """And the Job's answer to that, by its failure policy."""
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
