"""The node's programs, with their flags and files."""

import json
import sys
from pathlib import Path

from tests.testbed import images, tools
from tests.testbed.cache import REPOSITORY
from tests.testbed.node import layout
from tests.testbed.node.layout import STATE


def configure():
    """Writes each program's files, and returns the commands by name."""
    admin, key, certificate = f"--kubeconfig={layout.INNER_KUBECONFIG}", STATE / "key.pem", STATE / "cert.pem"
    alone = (admin, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400")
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
            # With these a test can inject a container, as a service mesh would.
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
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
        "scheduler": ("kube-scheduler", *alone),
        "containerd": ("containerd", f"--config={_write('/run/containerd.toml', _containerd())}"),
        "kubelet": (
            "kubelet",
            admin,
            f"--node-ip={layout.ADDRESS}",
            f"--config={_write('/run/kubelet.json', _kubelet())}",
        ),
        "gpu-plugins": (sys.executable, "-m", "tests.testbed.node.gpu_plugins"),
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


def _containerd():
    addresses = {"type": "host-local", "subnet": layout.POD_RANGE, "gateway": layout.ADDRESS}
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
        root = "{layout.IMAGE_STORE}"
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


def _kubelet():
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "evictionHard": {"memory.available": "10Mi"},
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "hairpinMode": "none",
        "resolvConf": "",
        "maxOpenFiles": 0,
        "kubeAPIQPS": 200,
        "kubeAPIBurst": 400,
    }
