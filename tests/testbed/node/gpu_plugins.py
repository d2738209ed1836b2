"""Stand-ins for NVIDIA's DRA driver and device plugin. They hand the real kubelet GPUs that are not there.

The few messages are written as protobuf by hand, by their field numbers in the kubelet's API.
"""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tests.testbed.commands import run, wait_until
from tests.testbed.node import layout
from tests.testbed.node.gpu_access import grant

_KUBELET = Path("/var/lib/kubelet")
_CDI_KIND = "testbed.invalid/gpu"


def message(*fields):
    """From (number, text or message) pairs."""
    data = b""
    for number, value in fields:
        payload = value.encode() if isinstance(value, str) else value
        data += bytes([number << 3 | 2])
        size = len(payload)
        while size > 127:
            data, size = data + bytes([size & 127 | 128]), size >> 7
        data += bytes([size]) + payload
    return data


def field(data, wanted):
    """Each value with that number, in a message that holds only texts and messages."""
    stream = iter(data)
    for tag in stream:
        size = 0
        for place, byte in enumerate(stream):
            size |= (byte & 127) << 7 * place
            if byte < 128:
                break
        value = bytes(next(stream) for _ in range(size))
        if tag >> 3 == wanted:
            yield value


def _get(*words):
    return json.loads(run("kubectl", f"--kubeconfig={layout.INNER_KUBECONFIG}", "get", "-ojson", *words).stdout)


def _claims(request):
    for claim in field(request, 1):
        yield [next(field(claim, number)).decode() for number in (1, 2, 3)]


def prepare_claims(request, _):
    answers = []
    for namespace, uid, name in _claims(request):
        claim, space = _get("-n", namespace, f"resourceclaim/{name}", f"namespace/{namespace}")["items"]
        driver = space["metadata"]["labels"].get(layout.DRIVER_LABEL, "simulated")
        devices = [
            (
                1,
                message(
                    (1, r["request"]),
                    (2, r["pool"]),
                    (3, r["device"]),
                    (4, f"{_CDI_KIND}={driver}-{r['device']}"),
                ),
            )
            for r in claim["status"]["allocation"]["devices"]["results"]
        ]
        answers.append((1, message((1, uid), (2, message(*devices)))))
    return message(*answers)


def release_claims(request, _):
    return message(*((1, message((1, uid), (2, b""))) for _, uid, _ in _claims(request)))


def list_devices(*_):
    yield message(*((1, message((1, gpu), (2, "Healthy"))) for gpu in layout.GPUS))
    threading.Event().wait()


def allocate(request, _):
    answers = []
    for container in field(request, 1):
        variables, mounts = grant([gpu.decode() for gpu in field(container, 1)])
        read_only = bytes([3 << 3, 1])
        fields = [(1, message((1, name), (2, value))) for name, value in variables.items()]
        fields += [(2, message((1, inside), (2, outside)) + read_only) for inside, outside in mounts.items()]
        answers.append((1, message(*fields)))
    return message(*answers)


def _cdi_edits(gpu, driver):
    variables, mounts = grant([gpu], driver)
    return {
        "env": [f"{name}={value}" for name, value in variables.items()],
        "mounts": [
            {"hostPath": outside, "containerPath": inside, "options": ["ro", "bind"]}
            for inside, outside in mounts.items()
        ],
    }


def write_cdi_devices():
    devices = [
        {"name": f"{driver}-gpu-{index}", "containerEdits": _cdi_edits(gpu, driver)}
        for driver in ("simulated", "real")
        for index, gpu in enumerate(layout.GPUS)
    ]
    Path("/run/cdi").mkdir(exist_ok=True)
    Path("/run/cdi/gpus.json").write_text(json.dumps({"cdiVersion": "0.5.0", "kind": _CDI_KIND, "devices": devices}))


def serve(socket, services):
    server = grpc.server(ThreadPoolExecutor(8))
    for service, methods in services.items():
        handlers = {
            name: (
                grpc.unary_stream_rpc_method_handler if name == "ListAndWatch" else grpc.unary_unary_rpc_method_handler
            )(method)
            for name, method in methods.items()
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.add_insecure_port(f"unix://{socket}")
    server.start()
    return server


def main():
    write_cdi_devices()
    registry = _KUBELET / "device-plugins/kubelet.sock"
    wait_until(lambda: registry.exists() and (_KUBELET / "plugins_registry").exists(), "the kubelet")
    socket = _KUBELET / "plugins_registry/gpu.sock"
    info = message((1, "DRAPlugin"), (2, layout.DRA_DRIVER), (3, str(socket)), (4, "v1.DRAPlugin"))
    registration = {"GetInfo": lambda *_: info, "NotifyRegistrationStatus": lambda *_: b""}
    claims = {"NodePrepareResources": prepare_claims, "NodeUnprepareResources": release_claims}
    dra = serve(
        socket,
        {"pluginregistration.Registration": registration, "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": claims},
    )
    methods = {"GetDevicePluginOptions": lambda *_: b"", "ListAndWatch": list_devices, "Allocate": allocate}
    # A server that is collected removes the socket, which by then is its successor's.
    own, servers = registry.with_name("gpu.sock"), []
    while dra.wait_for_termination(0.5):
        # A kubelet that starts removes the plugins' sockets. NVIDIA's plugin, too, takes a while to come back.
        if not own.exists():
            time.sleep(2)
            servers.append(serve(own, {"v1beta1.DevicePlugin": methods}))
            register = grpc.insecure_channel(f"unix://{registry}").unary_unary("/v1beta1.Registration/Register")
            register(message((1, "v1beta1"), (2, "gpu.sock"), (3, "nvidia.com/gpu")), wait_for_ready=True)


if __name__ == "__main__":
    main()
