"""Gives the trainer its files: the run directory, an earlier run to start from, and the user's own mounts."""

from mpstrain.contract.resource.pod import INIT_DIR, RUNS_DIR
from mpstrain.contract.resource.spec import Spec
from mpstrain.contract.resource.status import Output
from mpstrain_operator.objects import Object


def volumes_and_mounts(spec: Spec, output: Output) -> tuple[list[Object], list[Object]]:
    """Returns the pod's volumes and the trainer's mounts of them.

    A claim becomes one volume however often it is mounted, because a pod that lists a claim twice never starts.
    """
    claims: dict[str, Object] = {}
    others: list[Object] = []
    mounts: list[Object] = []

    def mount_claim(claim: str, path: str, read_only: bool) -> None:
        source = {"claimName": claim, "readOnly": True}
        volume = claims.setdefault(claim, {"name": f"claim-{len(claims)}", "persistentVolumeClaim": source})
        # Unless the volume itself is read-only, fsGroup regroups every file on it.
        volume["persistentVolumeClaim"]["readOnly"] &= read_only
        mounts.append({"name": volume["name"], "mountPath": path, "readOnly": read_only})

    if output.claim_name:
        mount_claim(output.claim_name, RUNS_DIR, False)
    elif not spec.probe_only:
        others.append({"name": "runs", "emptyDir": {}})
        mounts.append({"name": "runs", "mountPath": RUNS_DIR})
    if spec.init_from and spec.init_from.claim_name and spec.init_from.claim_name != output.claim_name:
        mount_claim(spec.init_from.claim_name, INIT_DIR, True)
    for index, mount in enumerate(spec.pod.mounts):
        if mount.claim_name:
            mount_claim(mount.claim_name, mount.mount_path, mount.read_only)
        else:
            others.append({"name": f"config-{index}", "configMap": {"name": mount.config_map_name}})
            mounts.append({"name": f"config-{index}", "mountPath": mount.mount_path, "readOnly": True})
        mounts[-1] |= {"subPath": mount.sub_path} if mount.sub_path else {}
    return [*claims.values(), *others], mounts
