"""Finds runs, and the claim and the run directory that hold a run's results, even after its resource was deleted."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import ValidationError

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, failure
from mpstrain.api.schema import DNS_LABEL
from mpstrain.api.spec import OUTPUT_ANNOTATION, RUN_LABEL, SOURCE_ANNOTATION
from mpstrain.api.status import Output, Status
from mpstrain.config.keys import invalid

RETRY_ENDING = re.compile(r"-retry-[0-9a-f]{6}$")


class Run(NamedTuple):
    """Holds what is known of a run. A deleted one has only the labels and the output on its claim or bookmark."""

    name: str
    labels: dict[str, str]
    status: Status
    is_deleted: bool = False
    # A retry has the `identity` of the run that it goes on from.
    retry_of: str | None = None

    @classmethod
    def of(cls, resource: Object) -> "Run":
        metadata = resource["metadata"]
        source = metadata.get("annotations", {}).get(SOURCE_ANNOTATION)
        status = Status.model_validate(resource.get("status", {}))
        retry_of = source if RETRY_ENDING.search(metadata["name"]) else None
        return cls(metadata["name"], metadata.get("labels", {}), status, retry_of=retry_of)

    @property
    def identity(self) -> str:
        return self.output.path if self.has_claim else self.name

    def is_retried_among(self, runs: Iterable["Run"]) -> bool:
        return any(run.retry_of == self.identity for run in runs)

    @property
    def has_claim(self) -> bool:
        return bool(self.status.output and self.status.output.claim_name)

    @property
    def output(self) -> Output:
        assert self.status.output, "only a run that has a claim is asked"
        return self.status.output

    def check_directory(self) -> None:
        """A user can write the annotation that a deleted run's path comes from."""
        if not re.fullmatch(r"[a-z0-9][-a-z0-9]*", self.output.path):
            raise failure(f"{self.output.path!r:.80} is not the name of a run directory.")

    def path_of(self, member: str | None) -> str:
        """Returns the place on the claim of the run's results, or of one member's."""
        self.check_member(member)
        return f"{self.output.path}/{member}" if member else self.output.path

    def check_member(self, member: str | None) -> None:
        names = [known.name for known in self.status.members or ()]
        # A deleted run's members are known only to its claim.
        if member and not (re.fullmatch(DNS_LABEL, member) if self.is_deleted else member in names):
            raise invalid(f"{self.name} has no member {member!r:.80}. It has {', '.join(names) or 'none'}.")


def existing(kubectl: Kubectl, names: list[str], selector: str | None) -> list[Object]:
    """Returns the resources, or raises InputError if a name, or the label, finds none."""
    resources = kubectl.get(TRAININGS, *names, selector=selector)
    missing = set(names) - {resource["metadata"]["name"] for resource in resources}
    if missing or not resources:
        raise invalid(f"no run {_wanted(missing, selector)}. Check the namespace.")
    return resources


def existing_or_deleted(kubectl: Kubectl, names: list[str], selector: str | None) -> list[Run]:
    """Returns the runs. A deleted one is found by the name and the labels that its claim or bookmark carries."""
    runs = [Run.of(resource) for resource in kubectl.get(TRAININGS, *names, selector=selector)]
    deleted = set(names) - {run.name for run in runs}
    unknown = set(deleted)
    for metadata in _traces(kubectl, selector or RUN_LABEL) if selector or deleted else ():
        labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        aliases = {metadata["name"], labels.get(RUN_LABEL)}
        if selector or aliases & deleted:
            try:
                output = Output.model_validate_json(annotations.get(OUTPUT_ANNOTATION, ""))
            except ValidationError:
                continue
            if not any(run.has_claim and run.output.path == output.path for run in runs):
                source = annotations.get(SOURCE_ANNOTATION) if RETRY_ENDING.search(labels.get(RUN_LABEL, "")) else None
                runs.append(Run(metadata["name"], labels, Status(output=output), is_deleted=True, retry_of=source))
            unknown -= aliases
    if unknown or not runs:
        raise invalid(f"no run, and no claim of a deleted one, {_wanted(unknown, selector)}. Check the namespace.")
    return runs


def _traces(kubectl: Kubectl, selector: str) -> list[Object]:
    return [found["metadata"] for kind in ("pvc", "configmaps") for found in kubectl.get(kind, selector=selector)]


def with_results(kubectl: Kubectl, names: list[str], selector: str | None) -> list[Run]:
    """Returns the runs that have a claim. Raises InputError if there is none, or if a run that was named has none."""
    runs = existing_or_deleted(kubectl, names, selector)
    without = [run.name for run in runs if not run.has_claim]
    if without and (names or len(without) == len(runs)):
        raise invalid(f"{without[0]} has no claim: it is a probe, ephemeral, or has not begun.")
    return [run for run in runs if run.has_claim]


def _wanted(missing: set[str], selector: str | None) -> str:
    return f"is called {min(missing)}" if missing else f"matches {selector}"
