"""The node's programs, with their flags and files."""

import json
import sys
from pathlib import Path

from tests.testbed import images, tools
from tests.testbed.cache import REPOSITORY
from tests.testbed.node import layout
from tests.testbed.node.layout import STATE

_ADMIN = f"--kubeconfig={layout.INNER_KUBECONFIG}"
# With these a test can change a pod, as a service mesh or OpenShift would, and can try DRA's beta versions.
# EnvFiles is what the allocation mode devicePlugin needs.
_OPTIONAL_APIS = (
    "--feature-gates=MutatingAdmissionPolicy=true,EnvFiles=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true,resource.k8s.io/v1beta1=true,resource.k8s.io/v1beta2=true",
)


def configure():
    """Writes the files of each program of the first node, and returns the commands by name."""
    key, certificate = STATE / "key.pem", STATE / "cert.pem"
    alone = (_ADMIN, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400")
    return {
        "etcd": ("etcd", "--data-dir=/run/etcd", "--unsafe-no-fsync", "--log-level=warn"),
        "api-server": (
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--secure-port=443",
            f"--advertise-address={layout.ADDRESS}",
            f"--service-cluster-ip-range={layout.SERVICE_RANGE}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={STATE / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            # OpenShift has this on.
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            *(_OPTIONAL_APIS if tools.HAS_DRA else ()),
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--audit-policy-file={_write('/run/audit.json', _audit_policy())}",
            f"--audit-log-path={layout.AUDIT_LOG}",
        ),
        "controller-manager": (
            "kube-controller-manager",
            *alone,
            f"--root-ca-file={certificate}",
            f"--service-account-private-key-file={key}",
            "--pvclaimbinder-sync-period=2s",
        ),
        # Only this periodic retry notices that a pod's affinity to itself can now be met. Its default is five minutes.
        "scheduler": ("kube-scheduler", *alone, "--pod-max-in-unschedulable-pods-duration=10s"),
        **node_programs(layout.FIRST),
        "gpu-plugins": (sys.executable, "-m", "tests.testbed.node.gpu_plugins"),
        "second-node": (
            *("sh", "-c", 'until [ -e "$0" ]; do sleep 0.5; done; exec "$@"', layout.SECOND_WANTED),
            *("unshare", "--mount", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"),
            *(sys.executable, "-m", "tests.testbed.node.second"),
        ),
    }


def node_programs(node):
    """The same for the programs that every node has."""
    return {
        "containerd": ("containerd", f"--config={_write('/run/containerd.toml', _containerd(node))}"),
        "kubelet": (
            "kubelet",
            _ADMIN,
            f"--node-ip={layout.ADDRESS}",
            f"--config={_write('/run/kubelet.json', _kubelet(node))}",
        ),
    }


def _write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def _audit_policy():
    """Tests read from this log what the operator really wrote."""
    status = [{"group": "mpstrain.dev", "resources": ["cudampstrainings/status"]}]
    rules = [
        {"level": "RequestResponse", "verbs": ["patch"], "resources": status},
        {
            "level": "Metadata",
            "verbs": ["create", "update", "patch", "delete"],
            "userGroups": ["system:serviceaccounts"],
        },
    ]
    return {
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": rules,
    }


def _containerd(node):
    addresses = {"type": "host-local", "subnet": layout.POD_RANGE, "gateway": layout.ADDRESS}
    addresses["rangeStart"], addresses["rangeEnd"] = node.pod_addresses
    bridge = {
        "type": "bridge",
        "bridge": "cni0",
        "ipam": addresses | {"routes": [{"dst": layout.SERVICE_RANGE, "gw": layout.ADDRESS}]},
    }
    _write("/run/cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    # Starting Python for every call to runc would make each exec probe slow.
    edit = f'(cd "{REPOSITORY}" && "{sys.executable}" -m tests.testbed.node.gpu_runtime "$@")'
    wrapper = _write("/run/nvidia-runtime", f'#!/bin/sh\ncase " $* " in *" create "*) {edit};; esac\nexec runc "$@"\n')
    wrapper.chmod(0o755)
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    return f"""
        version = 2
        root = "{node.image_store}"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [{cri}]
        sandbox_image = "{images.SANDBOX}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        enable_cdi = true
        cdi_spec_dirs = ["/run/cdi"]
        [{cri}.cni]
        bin_dir = "{tools.node_packages() / "usr/lib/cni"}"
        conf_dir = "/run/cni"
        [{cri}.containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        [{cri}.containerd.runtimes.nvidia]
        runtime_type = "io.containerd.runc.v2"
        options = {{ BinaryName = "{wrapper}" }}
    """


def _kubelet(node):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "port": node.kubelet_port,
        "healthzPort": node.kubelet_port + 1,
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": node.cgroup_root,
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "featureGates": {"EnvFiles": True} if tools.HAS_DRA else {},
        "evictionHard": {"memory.available": "10Mi"},
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "hairpinMode": "none",
        "resolvConf": "",
        "maxOpenFiles": 0,
        "kubeAPIQPS": 200,
        "kubeAPIBurst": 400,
    }
