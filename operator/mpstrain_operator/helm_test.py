"""Implements `helm test`, which shows in one step that the operator, the images and a GPU node work together.

It creates one probeOnly run, and passes only if the operator reports MPS as validated.
"""

import asyncio
import json
import sys

from mpstrain.api.errors import Reason
from mpstrain.api.spec import API_VERSION, KIND
from mpstrain.api.status import Phase, Status
from mpstrain_operator.controller.api import Api
from mpstrain_operator.objects import TRAININGS


async def probe(namespace: str, timeout: float, pull_timeout: float) -> int:
    """Creates the resource, waits for its end, deletes it, and returns the test's exit code."""
    api = await Api.connect()
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "spec": {"probeOnly": True}}
    resource = await api.create(TRAININGS.path(namespace), manifest | {"metadata": {"generateName": "helm-test-"}})
    path = TRAININGS.path(namespace, resource["metadata"]["name"])
    try:
        status = await follow(api, path, timeout, pull_timeout)
    finally:
        await api.delete(path, resource["metadata"]["uid"])
        await api.close()
    print(f"{status.phase} with gpu.allocation={status.allocation}. {status.reason}: {status.message}")
    if status.evidence:
        print(json.dumps(status.evidence.manifest(), indent=2))
    return 0 if status.phase == Phase.SUCCEEDED else 1


async def follow(api: Api, path: str, timeout: float, pull_timeout: float) -> Status:
    """Returns the run's last status. A new node takes minutes to pull the image, so that time has its own limit."""
    status = Status()
    seconds_left = {"test.timeoutSeconds": timeout, "test.pullSeconds": pull_timeout}
    while not status.final:
        limit = "test.pullSeconds" if status.reason == Reason.POD_STARTING else "test.timeoutSeconds"
        if seconds_left[limit] <= 0:
            print(f"The run did not end within {limit}." + ("" if status.phase else " Is the operator running?"))
            break
        seconds_left[limit] -= 1
        await asyncio.sleep(1)
        earlier, status = status, Status.model_validate((await api.get(path) or {}).get("status", {}))
        if status.reason != earlier.reason:
            print(f"{status.reason}: {status.message}")
    return status


if __name__ == "__main__":
    sys.exit(asyncio.run(probe(sys.argv[1], *map(float, sys.argv[2:]))))
