"""Runs kubectl with the user's choice of cluster and namespace."""

import json
import shutil
import subprocess
from dataclasses import dataclass

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource import spec as resource
from mpstrain_operator.objects import Object

RUNS = f"{resource.PLURAL}.{resource.GROUP}"


@dataclass(frozen=True)
class Kubectl:
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def command(self, *words: str) -> list[str]:
        if not shutil.which("kubectl"):
            raise invalid("kubectl is not on PATH. Install it.")
        return ["kubectl", *(f"--{name}={value}" for name, value in vars(self).items() if value), *words]

    def run(self, *words: str, given: object = None) -> str:
        text = "" if given is None else json.dumps(given)
        done = subprocess.run(self.command(*words), input=text, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise failure(done.stderr)
        return done.stdout

    def get(self, kind: str, *names: str, selector: str | None = None) -> list[Object]:
        """Those of them that exist."""
        chosen = [f"--selector={selector}"] if selector else ["--", *names]
        text = self.run("get", kind, "--ignore-not-found", "--output=json", *chosen)
        found = json.loads(text) if text.strip() else {"items": []}
        items: list[Object] = found.get("items", [found])
        return items

    def create(self, manifests: list[Object], *flags: str) -> None:
        self.run("create", "--filename=-", *flags, given={"apiVersion": "v1", "kind": "List", "items": manifests})

    def delete(self, kind: str, *names: str, flags: tuple[str, ...] = ("--wait=false",)) -> None:
        if names:
            self.run("delete", kind, "--ignore-not-found", *flags, "--", *names)


def failure(said: str) -> MpstrainError:
    hint = " Is the mpstrain chart installed?" if resource.PLURAL in said and "resource type" in said else ""
    return MpstrainError(Reason.KUBECTL_FAILED, f"{said.strip()[-2000:] or 'kubectl failed.'}{hint}")
