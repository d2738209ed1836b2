"""The peer: one kopf `on.create` handler, as kopf's own walkthrough has it, that makes the same Job."""

import json
import sys
from pathlib import Path

import kopf
import kubernetes

from mpstrain.api.spec import GROUP, PLURAL, VERSION, parse_resource
from mpstrain_operator.manifests.job import GpuAccess
from mpstrain_operator.manifests.workload import workload
from mpstrain_operator.settings import load_settings

SETTINGS = load_settings(Path(sys.argv[1]))
kubernetes.config.load_kube_config()
JOBS = kubernetes.client.BatchV1Api()


@kopf.on.create(GROUP, VERSION, PLURAL)
def create(body, namespace, patch, **_):
    resource = json.loads(json.dumps(dict(body)))
    job = workload(resource, parse_resource(resource).spec, SETTINGS, GpuAccess("dra"))[-1]
    made = JOBS.create_namespaced_job(namespace, job)
    patch.status["job"] = {"name": made.metadata.name, "uid": made.metadata.uid}


kopf.run(namespaces=SETTINGS.namespaces, standalone=True)
