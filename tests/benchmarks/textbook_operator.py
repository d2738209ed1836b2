"""The peer: one kopf `on.create` handler, as kopf's own walkthrough has it, that makes the same Job."""

import json
import sys
from pathlib import Path

import kopf
import kubernetes

from mpstrain.contract.resource.spec import GROUP, PLURAL, VERSION, parse_resource
from mpstrain_operator import manifests, settings

SETTINGS = settings.load(Path(sys.argv[1]))
kubernetes.config.load_kube_config()
JOBS = kubernetes.client.BatchV1Api()


@kopf.on.create(GROUP, VERSION, PLURAL)
def create(body, namespace, patch, **_):
    run = json.loads(json.dumps(dict(body)))
    job = manifests.workload(run, parse_resource(run).spec, SETTINGS, manifests.GpuAccess("dra"))[-1]
    made = JOBS.create_namespaced_job(namespace, job)
    patch.status["job"] = {"name": made.metadata.name, "uid": made.metadata.uid}


kopf.run(namespaces=SETTINGS.namespaces, standalone=True)
