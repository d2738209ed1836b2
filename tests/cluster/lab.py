"""One namespace of the cluster, as a researcher uses it."""

import contextlib
import json
import secrets

import pytest

from mpstrain.api.spec import API_VERSION, KIND
from tests.programs import TINY
from tests.testbed import images, tools
from tests.testbed.cluster import manifest
from tests.testbed.commands import wait_until
from tests.testbed.node.layout import STATE

needs_dra = pytest.mark.skipif(not tools.HAS_DRA, reason="DRA, env files and mutating policies need Kubernetes 1.34")

FINAL = ("Succeeded", "Failed")
_SMALL = {key: value for key, value in TINY.items() if key != "algo.max_iterations"}


def run(name, labels=None, **spec):
    return manifest(API_VERSION, KIND, name, labels, spec=spec)


def tiny(name, overrides=None, **spec):
    """Real training on the CPU, at a few hundred iterations a second."""
    return run(
        name, **{"task": "pendulum", "device": "cpu", "iterations": 25, "overrides": _SMALL | (overrides or {})} | spec
    )


def refused(name, labels=None, **spec):
    """The quickest pod there is: the trainer refuses a key before it imports torch.

    The operator leaves that key to the trainer, because the run names an image of its own.
    """
    image = images.reference("trainer", json.loads((STATE / "values.json").read_text())["image"]["tag"])
    fields = {"task": "pendulum", "device": "cpu", "overrides": {"env.typo": 1}, "storage": {"ephemeral": True}}
    return run(name, labels, **fields | spec | {"pod": {"image": image} | spec.get("pod", {})})


def has_checkpoint(status):
    return status.get("output", {}).get("lastCheckpoint")


@contextlib.contextmanager
def new_lab(cluster):
    """A namespace of its own, which enforces the `restricted` profile."""
    made = Lab(cluster, f"lab-{secrets.token_hex(3)}")
    cluster.add_volumes()
    cluster.add_namespace(made.namespace)
    yield made
    # At once, because the next test may need the GPUs.
    made.kubectl("delete", "cmt,jobs", "--all", "--wait=false", check=False)
    cluster.kubectl("delete", "namespace", made.namespace, "--wait=false", check=False)


def verdict(found, kind):
    condition = next(c for c in found["status"]["conditions"] if c["type"] == kind)
    return condition["status"], condition["reason"]


class Lab:
    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace

    def kubectl(self, *words, **options):
        return self.cluster.kubectl("-n", self.namespace, *words, **options)

    def module(self, name, text):
        """Returns the part of `spec.pod` that puts a module with this text on the trainer's path."""
        self.apply(manifest("v1", "ConfigMap", name, data={f"{name}.py": text}))
        return {
            "env": [{"name": "PYTHONPATH", "value": "/own"}],
            "mounts": [{"configMapName": name, "mountPath": "/own"}],
        }

    def add_disk(self, name):
        """Adds a claim that is bound to a volume of its own, and returns that volume's folder."""
        volume_name = f"{self.namespace}-{name}"
        folder = STATE / "volumes" / volume_name
        folder.mkdir()
        folder.chmod(0o777)
        disk = {"storageClassName": "", "accessModes": ["ReadWriteOnce"]}
        volume = disk | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        claim = disk | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": volume_name}
        self.apply(
            manifest("v1", "PersistentVolume", volume_name, spec=volume),
            manifest("v1", "PersistentVolumeClaim", name, spec=claim),
        )
        return folder

    def plugin(self, *words, code=0):
        done = self.cluster.kubectl("mpstrain", *words, "-n", self.namespace, check=False)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def apply(self, *manifests, **options):
        return self.cluster.apply(*manifests, namespace=self.namespace, **options)

    def get(self, *words):
        return self.cluster.get("-n", self.namespace, *words)

    def items(self, *words):
        return self.cluster.items("-n", self.namespace, *words)

    def pods(self, name):
        return self.items("pods", "-l", f"mpstrain.dev/run={name}")

    def patch(self, name, kind="cmt", **spec):
        self.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def evict(self, pod):
        eviction = json.dumps(manifest("policy/v1", "Eviction", pod))
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/eviction"
        self.cluster.kubectl("create", "--raw", path, "-f-", input=eviction)

    def image(self, name):
        return images.reference(name, self.cluster.tag)

    def until(self, name, holds=None, timeout=240, **fields):
        """The run, once its status has these fields and `holds` is true of it."""

        def look():
            found = self.get("cmt", name)
            status = found.get("status", {})
            if "phase" in status and fields.items() <= status.items() and (holds is None or holds(status)):
                return found
            assert status.get("phase") not in FINAL, f"it ended otherwise than with {fields}:\n{self._story(name)}"
            return None

        return wait_until(look, f"{name} to have {fields}", timeout, 0.4, lambda: self._story(name))

    def ended(self, name):
        return self.until(name, lambda status: status["phase"] in FINAL)

    def _story(self, name):
        logs = self.kubectl("logs", "-l", f"mpstrain.dev/run={name}", "--all-containers", check=False).stdout
        return f"{json.dumps(self.get('cmt', name).get('status'))}\n{logs}\n{self.cluster.operator_log()[-2000:]}"
