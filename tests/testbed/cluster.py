"""A handle on the running cluster. It never uses the user's own kube context."""

import contextlib
import json
import os
import secrets
import subprocess
import tarfile
from pathlib import Path

from tests.testbed import images, tools
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import TestbedError, run, say, taking_long, wait_until
from tests.testbed.node import layout
from tests.testbed.node.layout import STATE

CHART = REPOSITORY / "charts/mpstrain"
SYSTEM = "mpstrain-system"
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
_SPARE_VOLUMES = 12
_REGISTERED = "Got registration request from device plugin"
_HOSTNAME = "kubernetes.io/hostname"
_SMALL = {"requests": {"cpu": "10m", "memory": "64Mi"}}
# Two cores and no disks: the chart's own requests would leave room for no run.
SMALL_VALUES = {
    "runDefaults": {"resources": _SMALL, "sidecarResources": _SMALL, "storageSize": "1Gi"},
    "operator": {"progressSeconds": 1},
}


def manifest(api_version, kind, name, labels=None, **fields):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, "labels": labels or {}},
        **fields,
    }


DEVICE_CLASS = manifest("resource.k8s.io/v1", "DeviceClass", layout.DRA_DRIVER, spec={})
RUNTIME_CLASS = manifest("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="nvidia")
_GPU_SLICE = manifest(
    "resource.k8s.io/v1",
    "ResourceSlice",
    "simulated-gpus",
    spec={
        "driver": layout.DRA_DRIVER,
        "nodeName": layout.NAME,
        "pool": {"name": layout.NAME, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"gpu-{index}"} for index in range(len(layout.GPUS))],
    },
)


def _kubelet_log(node):
    path = STATE / "logs" / ("kubelet.log" if node == layout.FIRST else f"{node.name}-kubelet.log")
    return path.read_text()[-1500:] if path.exists() else "it never started"


class Cluster:
    def __init__(self, tag):
        self.tag = tag
        path = os.pathsep.join(map(str, (tools.kubernetes(), REPOSITORY / ".venv/bin", os.environ["PATH"])))
        folders = {name: str(STATE / "client") for name in ("KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME")}
        self.environment = os.environ | folders | {"KUBECONFIG": str(layout.KUBECONFIG), "PATH": path}

    def kubectl(self, *words, **options):
        return run("kubectl", *words, env=self.environment, **options)

    def helm(self, *words, major=4, **options):
        return run(tools.helm(major), *words, env=self.environment, **options)

    def get(self, *words):
        """None if there is no such object."""
        found = self.kubectl("get", "--ignore-not-found", "-ojson", *words).stdout
        return json.loads(found) if found else None

    def items(self, *words):
        return json.loads(self.kubectl("get", "-ojson", *words).stdout)["items"]

    def apply(self, *manifests, namespace="default", verb="apply", check=True):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        return self.kubectl(verb, "-n", namespace, "-f-", input=listed, check=check)

    def inside(self, *namespaces):
        """The words that make a command run in those of the node's namespaces."""
        return ["nsenter", f"--target={(STATE / 'init.pid').read_text()}", *namespaces]

    def wait_for_node(self, timeout=120):
        def explain():
            return f"Its logs are in {STATE / 'logs'}. The kubelet's ends:\n{_kubelet_log(layout.FIRST)}"

        wait_until(self._node_is_ready, "the node to be ready", timeout, explain=explain)

    def prepare(self):
        disks = manifest("storage.k8s.io/v1", "StorageClass", "local", provisioner="kubernetes.io/no-provisioner")
        disks["metadata"]["annotations"] = {"storageclass.kubernetes.io/is-default-class": "true"}
        self.apply(
            *((DEVICE_CLASS, _GPU_SLICE) if tools.HAS_DRA else ()),
            RUNTIME_CLASS,
            disks | {"volumeBindingMode": "WaitForFirstConsumer"},
            manifest("v1", "Namespace", SYSTEM, RESTRICTED),
        )
        self.add_volumes()
        say("installing the chart")
        self.install()

    @contextlib.contextmanager
    def second_node(self):
        """Adds a node with no GPU and with disks of its own, and removes it and its pods afterwards."""
        name, words = layout.SECOND.name, ("-ojsonpath={.metadata.name}|{.spec.taints}", "--ignore-not-found")
        layout.SECOND_WANTED.touch()
        try:
            wait_until(
                lambda: self.kubectl("get", "node", name, *words).stdout == f"{name}|",
                "the second node",
                explain=lambda: _kubelet_log(layout.SECOND),
            )
            self.add_volumes(name)
            yield name
        finally:
            self.cut_power_of_second_node()
            self.kubectl("delete", "node", name, "--ignore-not-found")
            self.kubectl("delete", "pods", "-A", f"--field-selector=spec.nodeName={name}", "--force")
            self.kubectl("delete", "pv", "-l", f"{_HOSTNAME}={name}", "--wait=false")

    def cut_power_of_second_node(self):
        layout.SECOND_WANTED.unlink(missing_ok=True)
        self._kill("second-node")

    def values(self, folder=STATE):
        path = folder / "values.json"
        path.write_text(json.dumps(SMALL_VALUES | {"image": {"registry": images.REGISTRY, "tag": self.tag}}))
        return path

    def install(self, *settings, major=4, chart=CHART, wait=True):
        """Installs or upgrades, with `key=value` settings over the testbed's own."""
        changes = [f"--set={setting}" for setting in settings]
        self.helm(
            "upgrade",
            "--install",
            "mpstrain",
            chart,
            "-n",
            SYSTEM,
            "-f",
            self.values(),
            *changes,
            major=major,
        )
        if wait:
            self.wait_for_operator()

    def wait_for_operator(self):
        if self.kubectl(
            "rollout", "status", "-n", SYSTEM, "deployment/mpstrain", "--timeout=3m", check=False
        ).returncode:
            said = self.kubectl("describe", "-n", SYSTEM, "pods").stdout[-3000:]
            raise TestbedError(f"the operator did not get ready:\n{said}\n{self.operator_log()}")

    def operator_log(self):
        return self.kubectl("logs", "-n", SYSTEM, "deployment/mpstrain", "--tail=60", check=False).stdout

    def add_namespace(self, name, labels=None):
        self.apply(manifest("v1", "Namespace", name, RESTRICTED | (labels or {})))
        wait_until(lambda: self.get("-n", name, "serviceaccount/default"), "the namespace's account", interval=0.05)

    def add_volumes(self, node=layout.NAME):
        """Keeps some ready to be claimed. Each is root's and mode 0755, as a new cloud disk is."""
        present = self.items("pv", "-l", f"{_HOSTNAME}={node}")
        spare = sum(volume["status"]["phase"] in ("Available", "Pending") for volume in present)
        here = {"matchExpressions": [{"key": _HOSTNAME, "operator": "In", "values": [node]}]}
        volumes = []
        for _ in range(_SPARE_VOLUMES - spare):
            folder = STATE / "volumes" / f"volume-{secrets.token_hex(4)}"
            folder.mkdir(parents=True)
            folder.chmod(0o755)
            spec = {
                "storageClassName": "local",
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "100Gi"},
            }
            place = {
                "local": {"path": str(folder)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
            }
            volumes.append(manifest("v1", "PersistentVolume", folder.name, {_HOSTNAME: node}, spec=spec | place))
        if volumes:
            self.apply(*volumes, verb="create")

    def results(self, run_object):
        """A run's directory, as this machine sees its volume."""
        output = run_object["status"]["output"]
        claim = self.get("-n", run_object["metadata"]["namespace"], "pvc", output["claimName"])
        return STATE / "volumes" / claim["spec"]["volumeName"] / output["path"]

    def restart_api_server(self):
        self._kill("api-server")
        wait_until(self._node_is_ready, "the API server")

    def restart_kubelet(self):
        """Returns once the device plugin has registered again."""
        log = STATE / "logs/kubelet.log"
        before = log.read_text().count(_REGISTERED)
        self._kill("kubelet")
        wait_until(lambda: log.read_text().count(_REGISTERED) > before and self._node_is_ready(), "the device plugin")
        if tools.HAS_DRA:
            # A kubelet that starts wipes its node's slices, and a real driver publishes them again.
            self.apply(_GPU_SLICE)

    def audit(self, namespace):
        """The writes of service accounts there, in order."""
        lines = (
            line for path in sorted(layout.AUDIT_LOG.parent.glob("audit*")) for line in path.read_text().splitlines()
        )
        return [json.loads(line) for line in lines if f"/namespaces/{namespace}/" in line and line.endswith("}")]

    def _kill(self, program):
        """Kills one of the first node's programs, and waits until the node has started it again."""
        pid_file = STATE / f"{program}.inner-pid"
        pid = pid_file.read_text()
        run(*self.inside("--pid", "--mount"), "kill", "-KILL", pid)
        wait_until(lambda: pid_file.read_text() != pid, f"a new {program}")

    def _node_is_ready(self):
        words = "get", "node", layout.NAME, "-ojsonpath={.spec.taints}|{.status.allocatable.nvidia\\.com/gpu}"
        return self.kubectl(*words, "--request-timeout=5s", check=False).stdout == f"|{len(layout.GPUS)}"

    def ctr(self):
        """The words that start a command to the first node's containerd."""
        return [*self.inside("--mount"), str(tools.node_packages() / "usr/bin/ctr"), "--namespace=k8s.io"]

    def load_images(self):
        ctr = self.ctr()
        wanted = {entry["annotations"][images.REFERENCE] for entry in images.index()}
        present = {name for name in run(*ctr, "images", "list", "--quiet").stdout.split() if images.REGISTRY in name}
        if wanted <= present:
            return
        known = {images.blob(name) for name in run(*ctr, "content", "list", "--quiet").stdout.split()}
        with (
            taking_long("loading the images into the node"),
            subprocess.Popen([*ctr, "images", "import", "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as load,
        ):
            with tarfile.open(fileobj=load.stdin, mode="w|", bufsize=2**20, copybufsize=2**20) as archive:
                for path in Path(images.LAYOUT).rglob("*"):
                    if path.is_file() and (path not in known or path.stat().st_size < 2**20):
                        archive.add(path, path.relative_to(images.LAYOUT))
            load.stdin.close()
        if load.returncode:
            raise TestbedError("containerd did not take the images")
        # The kubelet's side of containerd also names each image by its ID, which alone would keep its gigabytes.
        rows = [line.split() for line in run(*ctr, "images", "list").stdout.splitlines()[1:]]
        kept = {entry["digest"] for entry in images.index()}
        if old := [name for name, _, digest, *_ in rows if digest not in kept or name in present - wanted]:
            run(*ctr, "images", "remove", "--sync", *old)
