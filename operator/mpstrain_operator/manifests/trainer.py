"""Turns a spec into what the trainer's container is started with: its arguments and its environment variables."""

from dataclasses import replace

from mpstrain.contract.config.members import MemberRequest
from mpstrain.contract.config.settings import TrainRequest
from mpstrain.contract.resource.pod import INIT_DIR, MPS_DIR, RUNS_DIR
from mpstrain.contract.resource.spec import Spec
from mpstrain.contract.resource.status import Allocation, Output
from mpstrain_operator.objects import Object

_KERNEL_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "WARP_CACHE_PATH": "warp",
    "CUDA_CACHE_PATH": "cuda",
}


def arguments(spec: Spec, output: Output, allocation: Allocation | None) -> list[str]:
    """Returns the arguments of `mpstrain`. Where there is no sidecar, `mps run` provides the daemon around them."""
    words = ["probe", "--json"] if spec.probe_only else _train_arguments(spec, output)
    if spec.uses_mps and allocation == "inContainer":
        paths = (f"--pipe-dir={MPS_DIR}/pipe", f"--log-dir={MPS_DIR}/log", "--failure-file=/dev/termination-log")
        words = ["mps", "run", *paths, "--", "mpstrain", *words]
    return [_escape(word) for word in words]


def code_directory(spec: Spec) -> str | None:
    """Returns the folder to which `kubectl mpstrain submit --code` uploaded the user's code."""
    return f"{RUNS_DIR}/code/{spec.code.sha256}" if spec.code else None


def environment(spec: Spec, output: Output) -> list[Object]:
    """Returns the variables that a user may override. The Job's template adds those that a user may not."""
    # A user's own image may set neither. torch looks up USER, since the pod's UID is in no /etc/passwd.
    defaults = {"HOME": "/tmp", "USER": "mpstrain"}
    if output.access and output.claim_name and spec.device == "cuda":
        # Compiled kernels outlive the pod. They are code, so runs on one claim share them only if they share a UID.
        caches = f"{RUNS_DIR}/kernel_caches_{output.access.run_as_user or 'assigned'}"
        defaults |= {name: f"{caches}/{folder}" for name, folder in _KERNEL_CACHES.items()}
    variables = {name: {"name": name, "value": value} for name, value in defaults.items()}
    variables |= {variable.name: variable.manifest() for variable in spec.pod.env}
    if code := code_directory(spec):
        rest = variables.get("PYTHONPATH", {}).get("value")
        variables["PYTHONPATH"] = {"name": "PYTHONPATH", "value": f"{code}:{rest}" if rest else code}
    return [item | {"value": _escape(item["value"])} if "value" in item else item for item in variables.values()]


def _train_arguments(spec: Spec, output: Output) -> list[str]:
    log_dir = f"training.log_dir={RUNS_DIR}/{output.path}"
    if not spec.members:
        return ["train", *_request(spec, output).argv(), log_dir]
    members = [MemberRequest.of(name, _request(trainer, output)) for name, trainer in spec.trainers().items()]
    return ["train", *(member.argument() for member in members), log_dir]


def _request(spec: Spec, output: Output) -> TrainRequest:
    request, source = spec.request(), spec.init_from
    if source is None:
        return request
    root = RUNS_DIR if source.claim_name in (None, output.claim_name) else INIT_DIR
    start = {"training.init_from": f"{root}/{source.path}", "training.init_weights_only": source.weights_only}
    return replace(request, overrides={**request.overrides, **start})


def _escape(text: str) -> str:
    """Makes text arrive as it was typed. Kubernetes expands $(NAME) in arguments and variables, and reads $$ as $."""
    return text.replace("$", "$$")
