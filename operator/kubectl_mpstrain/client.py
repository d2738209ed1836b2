"""Reaches the cluster by running kubectl, so that every context and way of logging in works as the user set it up."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.api.spec import GROUP, PLURAL
from mpstrain.config.keys import invalid

# A Kubernetes object, as its JSON.
Object = dict[str, Any]

TRAININGS = f"{PLURAL}.{GROUP}"


@dataclass(frozen=True)
class Kubectl:
    """Runs kubectl with the user's choice of namespace, context and kubeconfig."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None
    # This replaces the image that a run has recorded for helper pods.
    helper_image: str | None = None

    def command(self, *words: str) -> list[str]:
        if not shutil.which("kubectl"):
            raise invalid("kubectl is not on PATH. Install it.")
        flags = {"namespace": self.namespace, "context": self.context, "kubeconfig": self.kubeconfig}
        return ["kubectl", *(f"--{name}={value}" for name, value in flags.items() if value), *words]

    def is_denied(self, *request: str) -> bool:
        """Returns whether the cluster says that the user may not do this."""
        answer = subprocess.run(self.command("auth", "can-i", *request), capture_output=True, encoding="utf-8")
        return answer.stdout.split()[:1] == ["no"]

    def run(self, *words: str, stdin: object = None) -> str:
        """Returns what kubectl printed, and raises if it failed. `stdin` is sent to it as JSON."""
        text = "" if stdin is None else json.dumps(stdin)
        done = subprocess.run(self.command(*words), input=text, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise failure(done.stderr)
        return done.stdout

    def get(self, kind: str, *names: str, selector: str | None = None) -> list[Object]:
        """Returns the objects with these names, or with this label. One that does not exist is left out."""
        chosen = [f"--selector={selector}"] if selector else ["--", *names]
        text = self.run("get", kind, "--ignore-not-found", "--output=json", *chosen)
        found = json.loads(text) if text.strip() else {"items": []}
        items: list[Object] = found.get("items", [found])
        return items

    def get_one(self, kind: str, name: str) -> Object | None:
        return next(iter(self.get(kind, name)), None)

    def create(self, manifests: list[Object], *flags: str) -> None:
        self.run("create", "--filename=-", *flags, stdin={"apiVersion": "v1", "kind": "List", "items": manifests})

    def delete(self, kind: str, *names: str, flags: tuple[str, ...] = ("--wait=false",)) -> None:
        if names:
            self.run("delete", kind, "--ignore-not-found", *flags, "--", *names)


def failure(message: str) -> MpstrainError:
    """Returns the error for something that went wrong on the cluster's side."""
    hint = " Is the mpstrain chart installed?" if PLURAL in message and "resource type" in message else ""
    return MpstrainError(Reason.KUBECTL_FAILED, f"{message.strip()[-2000:] or 'kubectl failed.'}{hint}")


def printable(text: str) -> str:
    """Removes control characters, so that the text cannot steer the user's terminal."""
    return "".join(letter for letter in text if letter.isprintable() or letter in "\n\t")
