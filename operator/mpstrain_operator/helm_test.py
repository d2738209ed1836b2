"""Implements `helm test`, which shows in one step that the operator, the images and a GPU node work together.

It creates one probeOnly run, and passes only if the operator reports MPS as validated.
"""

import asyncio
import json
import sys

from mpstrain.contract.resource.spec import API_VERSION, KIND
from mpstrain.contract.resource.status import Phase, Status
from mpstrain_operator.controller.api import Api
from mpstrain_operator.objects import TRAININGS


async def probe(namespace: str, timeout: float) -> int:
    """Creates the resource, waits for its end, deletes it, and returns the test's exit code."""
    api, status = await Api.connect(), Status()
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "spec": {"probeOnly": True}}
    resource = await api.create(TRAININGS.path(namespace), manifest | {"metadata": {"generateName": "helm-test-"}})
    path = TRAININGS.path(namespace, resource["metadata"]["name"])
    try:
        async with asyncio.timeout(timeout):
            while not status.final:
                await asyncio.sleep(1)
                status = Status.model_validate((await api.get(path) or {}).get("status", {}))
    except TimeoutError:
        print(f"The run did not end in {timeout:g} s." + ("" if status.phase else " Is the operator running?"))
    finally:
        await api.delete(path, resource["metadata"]["uid"])
        await api.close()
    print(f"{status.phase} with gpu.allocation={status.allocation}. {status.reason}: {status.message}")
    if status.evidence:
        print(json.dumps(status.evidence.manifest(), indent=2))
    return 0 if status.phase == Phase.SUCCEEDED else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(probe(sys.argv[1], float(sys.argv[2]))))
