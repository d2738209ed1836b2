"""Finds the claim and the run directory that hold a run's results, even after its resource was deleted."""

from pydantic import ValidationError

from kubectl_mpstrain.client import TRAININGS, Kubectl
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.resource.spec import OUTPUT_ANNOTATION, RUN_LABEL
from mpstrain.contract.resource.status import Output


def locate(kubectl: Kubectl, names: list[str], selector: str | None) -> list[Output]:
    """Returns where each run's results are. A deleted run is found by the name and labels that its claim carries."""
    resources = kubectl.get(TRAININGS, *names, selector=selector)
    outputs = {}
    for resource in resources:
        if (output := resource.get("status", {}).get("output")) and output.get("claimName"):
            outputs[output["path"]] = Output.model_validate(output)
        elif names:
            raise invalid(f"{resource['metadata']['name']} has no claim: it is a probe, ephemeral, or has not begun.")
    deleted = set(names) - {resource["metadata"]["name"] for resource in resources}
    unknown = set(deleted)
    for claim in kubectl.get("pvc", selector=selector or RUN_LABEL) if selector or deleted else ():
        metadata = claim["metadata"]
        aliases = {metadata["name"], metadata.get("labels", {}).get(RUN_LABEL)}
        if selector or aliases & deleted:
            try:
                stored = Output.model_validate_json(metadata.get("annotations", {}).get(OUTPUT_ANNOTATION, ""))
            except ValidationError:
                continue
            outputs.setdefault(stored.path, stored)
            unknown -= aliases
    if unknown or not outputs:
        wanted = f"is called {min(unknown)}" if unknown else f"matches {selector}"
        raise invalid(f"no run, and no claim of a deleted one, {wanted}. Check the namespace.")
    return list(outputs.values())
