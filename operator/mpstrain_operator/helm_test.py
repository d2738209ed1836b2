"""What `helm test` runs: one probeOnly run, which passes only if the operator reports MPS as validated."""

import asyncio
import json
import sys

from mpstrain.contract.resource import spec as resource
from mpstrain.contract.resource.status import Phase, Status
from mpstrain_operator.api import Api
from mpstrain_operator.objects import RUNS


async def probe(namespace: str, timeout: float) -> int:
    api, status = await Api.connect(), Status()
    manifest = {"apiVersion": resource.API_VERSION, "kind": resource.KIND, "spec": {"probeOnly": True}}
    made = await api.create(RUNS.path(namespace), manifest | {"metadata": {"generateName": "helm-test-"}})
    path = RUNS.path(namespace, made["metadata"]["name"])
    try:
        async with asyncio.timeout(timeout):
            while not status.final:
                await asyncio.sleep(1)
                status = Status.model_validate((await api.get(path) or {}).get("status", {}))
    except TimeoutError:
        print(f"The run did not end in {timeout:g} s." + ("" if status.phase else " Is the operator running?"))
    finally:
        await api.delete(path, made["metadata"]["uid"])
        await api.close()
    print(f"{status.phase} with gpu.allocation={status.allocation}. {status.reason}: {status.message}")
    if status.evidence:
        print(json.dumps(status.evidence.manifest(), indent=2))
    return 0 if status.phase == Phase.SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(probe(sys.argv[1], float(sys.argv[2]))))
