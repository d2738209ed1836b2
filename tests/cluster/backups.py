"""Does to runs and claims what a backup tool does: it keeps what a user could have written, and creates that anew."""

import json

from mpstrain.api.status import Status
from mpstrain_operator.plan.backup import record_to_store
from tests.testbed.commands import wait_until


def take(lab):
    """A record is written just after its status, and a backup from between the two has the run as it was before."""

    def once_recorded():
        runs = lab.items("cmt")
        return not any(record_to_store(run, Status.model_validate(run["status"])) for run in runs) and runs

    return wait_until(once_recorded, "each run's record to follow its status")


def kept(item):
    metadata = {name: value for name, value in item["metadata"].items() if name in ("name", "labels", "annotations")}
    return {name: item[name] for name in ("apiVersion", "kind", "spec")} | {"metadata": metadata}


def restore_run(lab, resource, *, with_status):
    """Velero writes the status a moment after the resource, whole, over whatever is there by then."""
    lab.apply(kept(resource), verb="create")
    if with_status:
        replacement = json.dumps([{"op": "add", "path": "/status", "value": resource["status"]}])
        lab.kubectl(
            "patch", "cmt", resource["metadata"]["name"], "--subresource=status", "--type=json", "-p", replacement
        )


def restore_claim(lab, claim):
    """The volume has kept its files, as one made from a snapshot would have."""
    lab.cluster.kubectl(
        "patch", "pv", claim["spec"]["volumeName"], "--type=merge", "-p", '{"spec": {"claimRef": null}}'
    )
    restored = kept(claim)
    annotations = restored["metadata"]["annotations"]
    restored["metadata"]["annotations"] = {name: text for name, text in annotations.items() if "mpstrain" in name}
    lab.apply(restored, verb="create")
