"""Operator processes in place of the installed one: in the node's network, with the chart's rights and settings."""

import contextlib
import json
import subprocess
import sys

from tests.programs import environment
from tests.testbed.cluster import SYSTEM
from tests.testbed.commands import run, wait_until
from tests.testbed.lifecycle import kubeconfig

_RELAY_PORT, _FIRST_PORT = 6443, 18000
_OWN_PODS = ("-n", SYSTEM, "-l", "app.kubernetes.io/name=mpstrain-operator")
_READY = "import sys, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(sys.argv[1])"


class Operators:
    def __init__(self, lab, folder, drop_chance=None, seed=0, relist_seconds=2, relayed=True, release=None):
        """With `release`, they run the source in that folder, and the installed operator is left as it is."""
        self._release = release
        self._lab, self._cluster, self.folder = lab, lab.cluster, folder
        self._relay = (_RELAY_PORT, seed, drop_chance or 0) if relayed else None
        self._relist_seconds = relist_seconds
        self._stack = contextlib.ExitStack()
        self.ports = {}

    def __enter__(self):
        cluster, scale = self._cluster, ("scale", "-n", SYSTEM, "deployment/mpstrain")
        settings = json.loads(cluster.get("-n", SYSTEM, "configmap/mpstrain")["data"]["settings.json"])
        own = {"namespaces": [self._lab.namespace], "relistSeconds": self._relist_seconds}
        (self.folder / "settings.json").write_text(json.dumps(settings | own))
        token = cluster.kubectl("create", "token", "-n", SYSTEM, "mpstrain").stdout.strip()
        (self.folder / "kubeconfig").write_text(kubeconfig(_RELAY_PORT if self._relay else 443, token))
        self._log = self._stack.enter_context((self.folder / "operators.log").open("w"))
        if not self._release:
            self._stack.callback(cluster.wait_for_operator)
            self._stack.callback(cluster.kubectl, *scale, "--replicas=1")
            cluster.kubectl(*scale, "--replicas=0")
            wait_until(lambda: not cluster.items("pods", *_OWN_PODS), "the installed operator to stop")
        if self._relay:
            self.network = self.start("-m", "tests.testbed.node.relay", *self._relay)
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def running(self):
        return [process for process in self.ports if process.poll() is None]

    def keep(self, count):
        """Starts as many as are missing, as a kubelet would.

        An operator may be missing although no test killed it: it exits by design when its watches fail.
        """
        while len(running := self.running) < count:
            port = _FIRST_PORT + len(self.ports)
            words = "-m", "mpstrain_operator", f"--settings={self.folder / 'settings.json'}", f"--port={port}"
            self.ports[self.start(*words)] = port
        return running

    def kill(self, *processes):
        """Returns once they have ended, so that `keep` does not count them."""
        for process in processes:
            process.kill()
            process.wait()

    def keep_until_ready(self, count):
        def ready(process):
            url = f"http://127.0.0.1:{self.ports[process]}/readyz"
            return run(*self._cluster.inside("--net"), sys.executable, "-c", _READY, url, check=False).returncode == 0

        wait_until(lambda: all(map(ready, self.keep(count))), "the operators to be ready", explain=self.logs)
        return self.running

    def logs(self):
        return (self.folder / "operators.log").read_text()[-6000:]

    def start(self, *words):
        command = [*self._cluster.inside("--net"), sys.executable, *map(str, words)]
        variables = environment({"KUBECONFIG": self.folder / "kubeconfig", "NO_PROXY": "*"})
        if self._release:
            variables["PYTHONPATH"] = f"{self._release}/operator:{self._release}/trainer"
        process = self._stack.enter_context(
            subprocess.Popen(command, env=variables, stdout=self._log, stderr=self._log)
        )
        self._stack.callback(process.kill)
        return process
