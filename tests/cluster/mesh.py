"""Adds a container that never exits to each new pod, as a service mesh does."""

import contextlib

from tests.testbed import images
from tests.testbed.cluster import manifest
from tests.testbed.commands import wait_until


@contextlib.contextmanager
def injected(lab, *, as_root):
    confined = 'capabilities: Object.spec.containers.securityContext.capabilities{drop: ["ALL"]}'
    fields = "runAsUser: 0" if as_root else f"allowPrivilegeEscalation: false, {confined}"
    security = f"Object.spec.containers.securityContext{{{fields}}}"
    value = f'Object.spec.containers{{name: "proxy", image: "{images.SANDBOX}", securityContext: {security}}}'
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}}
    mutation = {
        "patchType": "JSONPatch",
        "jsonPatch": {"expression": f'[JSONPatch{{op: "add", path: "/spec/containers/-", value: {value}}}]'},
    }
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "reinvocationPolicy": "Never",
        "mutations": [mutation],
    }
    version = "admissionregistration.k8s.io/v1beta1"
    both = (
        manifest(version, "MutatingAdmissionPolicy", lab.namespace, spec=policy),
        manifest(version, "MutatingAdmissionPolicyBinding", lab.namespace, spec={"policyName": lab.namespace}),
    )
    lab.apply(*both)
    # Pod Security refuses this pod, and names each container that it has by then.
    trial = ("run", "trial", "--image=any", "--dry-run=server")
    try:
        wait_until(lambda: '"proxy"' in lab.kubectl(*trial, check=False).stderr, "the policy to take effect")
        yield
    finally:
        lab.apply(*both, verb="delete")
