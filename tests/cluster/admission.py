"""Stand-ins for what other software does to new objects, as admission policies of the real API server."""

import contextlib
import json
import secrets

from tests.testbed import images
from tests.testbed.cluster import manifest
from tests.testbed.commands import wait_until

# The keys on which GKE Autopilot allows affinity, as its refusals list them.
_AUTOPILOT_KEYS = [
    "cloud.google.com/compute-class",
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-spot",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
]
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@contextlib.contextmanager
def _policy(lab, kind, resource, fields, in_effect, namespaces=()):
    """Applies to the lab's namespace and `namespaces`, from when `in_effect()` is true."""
    group, _, plural = resource.rpartition("/")
    rule = {"apiGroups": [group], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [plural]}
    here = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": [lab.namespace, *namespaces]}
    constraints = {"resourceRules": [rule], "namespaceSelector": {"matchExpressions": [here]}}
    name, mutating = f"stand-in-{secrets.token_hex(3)}", kind == "Mutating"
    version = f"admissionregistration.k8s.io/{'v1beta1' if mutating else 'v1'}"
    binding = {"policyName": name} | ({} if mutating else {"validationActions": ["Deny"]})
    both = (
        manifest(version, f"{kind}AdmissionPolicy", name, spec={"matchConstraints": constraints} | fields),
        manifest(version, f"{kind}AdmissionPolicyBinding", name, spec=binding),
    )
    lab.apply(*both)
    try:
        wait_until(in_effect, "the policy to take effect", 30)
        yield
    finally:
        lab.apply(*both, verb="delete")


def _adds(values):
    patches = ", ".join(f'JSONPatch{{op: "add", path: "{path}", value: {value}}}' for path, value in values.items())
    mutation = {"patchType": "JSONPatch", "jsonPatch": {"expression": f"[{patches}]"}}
    return {"reinvocationPolicy": "Never", "mutations": [mutation]}


def _trial_pod(lab, **spec):
    """All that the API server says of a pod that Pod Security allows."""
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}} | spec.pop("securityContext", {})
    containers = [{"name": "trial", "image": "any", "securityContext": confined}]
    pod = manifest("v1", "Pod", "trial", spec={"containers": containers, "securityContext": security} | spec)
    answer = lab.kubectl("create", "--dry-run=server", "-ojson", "-f-", input=json.dumps(pod), check=False)
    return answer.stdout + answer.stderr


def injected(lab, *, as_root):
    """Adds a container that never exits to each new pod, as a service mesh does."""
    confined = 'capabilities: Object.spec.containers.securityContext.capabilities{drop: ["ALL"]}'
    fields = "runAsUser: 0" if as_root else f"allowPrivilegeEscalation: false, {confined}"
    security = f"Object.spec.containers.securityContext{{{fields}}}"
    proxy = f'Object.spec.containers{{name: "proxy", image: "{images.SANDBOX}", securityContext: {security}}}'
    return _policy(lab, "Mutating", "pods", _adds({"/spec/containers/-": proxy}), lambda: '"proxy"' in _trial_pod(lab))


@contextlib.contextmanager
def openshift(lab, uid, namespaces):
    """As `restricted-v2` does: a pod that names no UID gets the namespace's, and one that names another is refused."""
    assigns = _adds({f"/spec/securityContext/{field}": uid for field in ("runAsUser", "fsGroup")})
    names_none = "!has(object.spec.securityContext.runAsUser) && !has(object.spec.securityContext.fsGroup)"
    assigns["matchConditions"] = [{"name": "unset", "expression": names_none}]
    in_range = " && ".join(f"object.spec.securityContext.?{f}.orValue(0) == {uid}" for f in ("runAsUser", "fsGroup"))
    refuses = {"validations": [{"expression": in_range, "message": "the UID is outside the namespace's range"}]}

    def refusing():
        return "outside" in _trial_pod(lab, securityContext={"runAsUser": 5})

    with (
        _policy(lab, "Mutating", "pods", assigns, lambda: str(uid) in _trial_pod(lab), namespaces),
        _policy(lab, "Validating", "pods", refuses, refusing, namespaces),
    ):
        yield


def autopilot(lab):
    """As GKE Autopilot does: affinity is allowed on a few keys only, and a pod with a GPU must say which kind."""
    node_terms = f"object.spec.?affinity.?nodeAffinity.?{_REQUIRED}.?nodeSelectorTerms.orValue([])"
    pod_terms = f"object.spec.?affinity.?podAffinity.?{_REQUIRED}.orValue([])"
    allowed = (
        f"{node_terms}.all(t, t.?matchExpressions.orValue([]).all(e, e.key in {_AUTOPILOT_KEYS}))"
        f" && {pod_terms}.all(t, t.topologyKey in {_AUTOPILOT_KEYS})"
    )
    refuses = {"validations": [{"expression": allowed, "message": "Autopilot allows no affinity on that key"}]}
    no_gpu = "object.spec.containers.all(c, !('nvidia.com/gpu' in c.?resources.?limits.orValue({})))"
    names_one = f"object.spec.?nodeSelector.orValue({{}}).exists(key, key in {_AUTOPILOT_KEYS[:2]})"
    refuses["validations"].append({"expression": f"{no_gpu} || {names_one}", "message": "Autopilot needs a GPU's kind"})
    term = {"matchExpressions": [{"key": "other", "operator": "Exists"}]}
    affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [term]}}}
    return _policy(lab, "Validating", "pods", refuses, lambda: "Autopilot" in _trial_pod(lab, affinity=affinity))


def suspending_every_job(lab):
    """As Kueue does with `manageJobsWithoutQueueName`."""

    def in_effect():
        return '"suspend": true' in lab.kubectl("create", "job", "a", "--image=a", "--dry-run=server", "-ojson").stdout

    return _policy(lab, "Mutating", "batch/jobs", _adds({"/spec/suspend": "true"}), in_effect)


def demanding_a_label(lab, resource, label):
    """As Kyverno or Gatekeeper do for cost reports. A refusal has the code 422, as an invalid object's has."""
    refuses = {
        "validations": [{"expression": f"object.metadata.?labels.{label}.hasValue()", "message": f"needs {label}"}]
    }

    def in_effect():
        trial_job = lab.kubectl("create", "job", "a", "--image=a", "--dry-run=server", check=False).stderr
        return f"needs {label}" in (_trial_pod(lab) if resource == "pods" else trial_job)

    return _policy(lab, "Validating", resource, refuses, in_effect)
