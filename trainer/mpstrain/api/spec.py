"""The CudaMpsTraining resource is the one description of a run, for the cluster and for `mpstrain train -f`.

Its trainer keys are checked before it takes a GPU, as far as that can be done away from its trainer.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from mpstrain.api.errors import InputError, Reason
from mpstrain.api.pod import PodOptions
from mpstrain.api.report import MAX_MEMBERS, MemberName
from mpstrain.api.schema import DNS_LABEL, Name, Quantity, RelativePath, Rule, Strict, Whole
from mpstrain.config import keys
from mpstrain.config.members import MemberRequest, about_member
from mpstrain.config.registry import ALGORITHMS, find_algorithm, find_simulator, find_task
from mpstrain.config.request import Request, mps_obstacle
from mpstrain.config.schema import Pipeline

GROUP = "mpstrain.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "CudaMpsTraining"
PLURAL = "cudampstrainings"

RUN_LABEL = f"{GROUP}/run"
SWEEP_LABEL = f"{GROUP}/sweep"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# While a run has this annotation, the operator makes its claim and no Job.
AWAITING_CODE = f"{GROUP}/awaiting-code"
# This holds a run's `status.output`, for use once the run is gone. It is on the claim that the operator made for the
# run, or else on a ConfigMap, the run's bookmark.
OUTPUT_ANNOTATION = f"{GROUP}/output"
# This names the run that another starts or goes on from.
SOURCE_ANNOTATION = f"{GROUP}/from"
# On a run, this holds what a restore needs of its status, since many backups keep no status.
RECORD_ANNOTATION = f"{GROUP}/record"

# The run's name is also the Job's name, and a label value on its pods.
NAME_PATTERN = f"^{DNS_LABEL}$"
NAME_LENGTH = 63
MUTABLE_FIELDS = ("suspend", "startDeadlineSeconds", "activeDeadlineSeconds", "ttlSecondsAfterFinished")

# These trainer keys have a field of their own. `overrides` refuses them, so that no setting has two homes.
FIELD_OF_KEY = {
    "training.device": "device",
    "training.cuda_process_sharing": "processSharing",
    "training.replay_pipeline": "replayPipeline",
    "training.log_dir": "storage",
    "training.init_from": "initFrom",
    "training.init_weights_only": "initFrom.weightsOnly",
    "algo.max_iterations": "iterations",
    "algo.seed": "seed",
}

# Linux starts no program that has a longer argument.
MAX_ARGUMENT_BYTES = 131_071
# Kubernetes stores no object of over 1.5 MiB, and the Job and its pod need some of that for the rest.
MAX_TOTAL_BYTES = 1_000_000

KUEUE_PREFIX = "kueue.x-k8s.io/"
# Velero would otherwise restore a Job or a pod beside the one that the operator makes for the restored run.
NOT_IN_BACKUPS = {"velero.io/exclude-from-backup": "true"}

_NEVER_PASSED_ON = (
    # Argo CD, Flux and Helm take whatever has these labels for their own, and would prune it.
    "app.kubernetes.io/instance",
    "app.kubernetes.io/managed-by",
    "argocd.argoproj.io/",
    "helm.",
    "kustomize.",
    "applyset.",
    # These say where one object came from.
    "velero.io/backup-name",
    "velero.io/restore-name",
    # Kubernetes and the operator select pods by these.
    "batch.kubernetes.io/",
    f"{GROUP}/",
)
_JOB_CONTROLLERS_OWN = ("job-name", "controller-uid")

if TYPE_CHECKING:
    Algorithm = str
else:
    Algorithm = Literal[*ALGORITHMS]
Positive = Annotated[int, Field(ge=1, le=2**31 - 1), Whole]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1), Whole]


def mounted_label(claim: str) -> str:
    """Returns the label of the pods that mount a claim. A claim's own name can be too long for one."""
    return f"{GROUP}/mounts-{hashlib.sha256(claim.encode()).hexdigest()[:16]}"


class Storage(Strict):
    size: Quantity | None = Field(None, description="The size of the claim that the operator makes.")
    storage_class_name: Name | None = Field(None, description="The class of that claim.")
    claim_name: Name | None = Field(None, description="Use this claim instead of making one.")
    ephemeral: bool = Field(False, description="Keep nothing: results and checkpoints go with the pod.")

    rules = (
        Rule(
            "[has(self.size) || has(self.storageClassName), has(self.claimName), self.ephemeral]"
            ".filter(chosen, chosen).size() <= 1",
            lambda s: sum(map(bool, (s.size is not None or s.storage_class_name, s.claim_name, s.ephemeral))) <= 1,
            "choose one: size and storageClassName, or claimName, or ephemeral",
        ),
    )


class InitFrom(Strict):
    claim_name: Name | None = Field(
        None, description="The claim that holds the earlier run. It is only read. Unset: this run's own claim."
    )
    path: RelativePath = Field(description="Its run directory or checkpoint, as in status.output.path.")
    weights_only: bool = Field(False, description="Take only the networks, and start at iteration 0.")


class Code(Strict):
    sha256: str = Field(pattern="^[0-9a-f]{64}$", description="The trainer starts in code/<this> on its claim.")


class MemberStart(Strict):
    path: RelativePath = Field(description="A run directory or checkpoint on this run's own claim.")
    weights_only: bool = Field(False, description="Take only the networks, and start at iteration 0.")


class Member(Strict):
    name: MemberName = Field(description="Its name, which is also that of its folder in the run directory.")
    seed: Natural | None = Field(None, description="Unset: the spec's.")
    overrides: dict[str, Any] = Field({}, description="Keys that are laid over the spec's.")
    iterations: Positive | None = Field(None, description="Unset: the spec's.")
    algorithm: Algorithm | None = Field(None, description="Unset: the spec's.")
    task: str | None = Field(None, min_length=1, max_length=253, description="Unset: the spec's.")
    init_from: MemberStart | None = Field(None, description="Unset: the spec's.")

    @field_validator("algorithm", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


class Spec(Strict):
    algorithm: Algorithm | None = Field(None, description="The learning algorithm. Unset: the task's default.")
    task: str | None = Field(
        None,
        min_length=1,
        max_length=253,
        description="A built-in task, gym:ID or module:factory. Required, unless probeOnly.",
    )
    simulator: str | None = Field(
        None, min_length=1, max_length=63, description="Unset: what the task uses on this device."
    )
    device: Literal["cuda", "cpu"] = Field("cuda", description="cuda takes one GPU, cpu none.")
    process_sharing: Literal["mps", "MPS", "none"] | None = Field(
        None, description="mps: prove CUDA MPS or fail. Unset: mps on cuda, none on cpu."
    )
    replay_pipeline: Pipeline | None = Field(
        None, description="How batches reach the device. Unset: the task's recipe, or cpu_pinned_double_buffer."
    )
    iterations: Positive | None = Field(None, description="Iterations to train for. Unset: the task's recipe.")
    seed: Natural | None = Field(None, description="Seeds everything.")
    overrides: dict[str, Any] = Field({}, description="Any other trainer key, such as algo.num_envs.")
    members: list[Member] | None = Field(
        None, min_length=1, max_length=MAX_MEMBERS, description="Whole runs that share the pod, its GPU and its daemon."
    )
    probe_only: bool = Field(False, description="Prove MPS on a node and stop. No training, no storage.")
    storage: Storage | None = Field(None, description="Where results go. Unset: a new claim, which outlives the run.")
    init_from: InitFrom | None = Field(None, description="Start from an earlier run's checkpoint.")
    code: Code | None = Field(None, description="Your own code, as `kubectl mpstrain submit --code` ships it.")
    suspend: bool = Field(False, description="Checkpoint and free the GPU; false goes on from there.")
    backoff_limit: Natural = Field(3, description="Retries after a fault. Drains use none.")
    start_deadline_seconds: Positive | None = Field(
        None, description="Fail if the trainer has never started by then. Queued or suspended time is free."
    )
    active_deadline_seconds: Positive | None = Field(
        None, description="Fail if the run has not ended by then. The clock restarts at each resume."
    )
    ttl_seconds_after_finished: Natural | None = Field(
        None, description="Remove the Job and its pods this long after the end. The run and its claim stay."
    )
    pod: PodOptions = Field(PodOptions(), description="Placement, resources and inputs of the pod.")

    rules = (
        Rule(
            "has(self.task) || self.probeOnly",
            lambda s: s.task or s.probe_only,
            "task is required, unless probeOnly is true",
        ),
        Rule(
            "self.device == 'cuda' || !has(self.processSharing) || self.processSharing == 'none'",
            lambda s: s.device == "cuda" or not s.uses_mps,
            "MPS shares a GPU, and device: cpu has none; use device: cuda or processSharing: none",
        ),
        Rule(
            "!self.probeOnly || self.device == 'cuda' && (!has(self.processSharing) || self.processSharing != 'none')",
            lambda s: s.uses_mps or not s.probe_only,
            "probeOnly proves MPS, so it needs device: cuda and processSharing: mps",
        ),
        Rule(
            "!has(self.code) || !self.probeOnly && !(has(self.storage) && self.storage.ephemeral)",
            lambda s: not (s.code and (s.probe_only or (s.storage and s.storage.ephemeral))),
            "code lies on the run's claim, and with probeOnly or ephemeral storage there is none",
        ),
        Rule(
            "!has(self.initFrom) || has(self.initFrom.claimName) || !(has(self.storage) && self.storage.ephemeral)",
            lambda s: not s.init_from or s.init_from.claim_name or not (s.storage and s.storage.ephemeral),
            "with ephemeral storage the run has no claim of its own; set initFrom.claimName",
        ),
        Rule(
            "!has(self.members) || !self.probeOnly",
            lambda s: not (s.members and s.probe_only),
            "probeOnly trains nothing, so it can have no members",
        ),
        Rule(
            "!has(self.members) || self.members.all(m, self.members.exists_one(other, other.name == m.name))",
            lambda s: len({member.name for member in s.members or ()}) == len(s.members or ()),
            "two members have the same name; rename one",
        ),
        Rule(
            "!has(self.members) || !(has(self.storage) && self.storage.ephemeral)"
            " || self.members.all(m, !has(m.initFrom))",
            lambda s: not (s.storage and s.storage.ephemeral and any(m.init_from for m in s.members or ())),
            "a member's initFrom lies on the run's own claim, and with ephemeral storage there is none",
        ),
    )

    @field_validator("algorithm", "device", "process_sharing", "replay_pipeline", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @property
    def uses_mps(self) -> bool:
        return self.device == "cuda" if self.process_sharing is None else self.process_sharing != "none"

    def request(self) -> Request:
        """Returns what to train, without the paths that only a cluster has. Raises InputError."""
        if self.task is None:
            raise _invalid("this resource is probeOnly and names no task. Run `mpstrain probe` instead.")
        overrides = keys.flatten(self.overrides)
        for key, value in overrides.items():
            if key in FIELD_OF_KEY:
                raise _invalid(f"spec.overrides cannot set {key}. Use spec.{FIELD_OF_KEY[key]}.")
            if isinstance(value, str) and "\0" in value:
                raise _invalid(f"spec.overrides.{key} holds a NUL character. Remove it.")
        own = {
            "training.device": self.device,
            "training.cuda_process_sharing": "mps" if self.uses_mps else None,
            "training.replay_pipeline": self.replay_pipeline,
            "algo.max_iterations": self.iterations,
            "algo.seed": self.seed,
        }
        given = {key: value for key, value in own.items() if value is not None}
        return Request(self.task, self.algorithm, self.simulator, given | overrides)

    def trainers(self) -> dict[str, "Spec"]:
        """Returns each member as a spec of its own, by name. A run that has no members is one trainer, named ""."""
        return {member.name: self._changed_by(member) for member in self.members} if self.members else {"": self}

    def check_training(self) -> None:
        """Makes every check that needs no GPU and no task. Raises InputError."""
        arguments: list[str] = []
        for name, trainer in self.trainers().items():
            with about_member(name):
                request = trainer.request()
                arguments += [MemberRequest.of(name, request).argument()] if name else request.argv()
                check_sizes(arguments, [f"{variable.name}={variable.value}" for variable in self.pod.env])
                check_request(request, own_image=bool(self.pod.image))

    def _changed_by(self, member: Member) -> "Spec":
        own = {name: value for name, value in member if value is not None and name != "name"}
        own["overrides"] = keys.flatten(self.overrides) | keys.flatten(member.overrides)
        if member.init_from:
            own["init_from"] = InitFrom.model_validate(member.init_from.manifest())
        return self.model_copy(update=own | {"members": None})


class Metadata(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")

    name: str | None = Field(None, max_length=NAME_LENGTH, pattern=NAME_PATTERN)
    namespace: str | None = None


class CudaMpsTraining(Strict):
    api_version: Literal["mpstrain.dev/v1alpha1"]
    kind: Literal["CudaMpsTraining"]
    metadata: Metadata = Metadata()
    spec: Spec


def parse_resource(document: object) -> CudaMpsTraining:
    """Checks one loaded YAML or JSON document. Its status, if it has one, is skipped. Raises InputError."""
    if not isinstance(document, dict):
        found = "an empty document" if document is None else f"{document!r:.60}"
        raise _invalid(f"found {found}, not a resource. It needs apiVersion, kind and spec.")
    if document.get("kind") != KIND:
        raise _invalid(f"kind is {document.get('kind')!r:.60}. Only a {KIND} describes a run.")
    try:
        return CudaMpsTraining.model_validate({k: v for k, v in document.items() if k != "status"})
    except ValidationError as error:
        raise _invalid(" ".join(explain(error, CudaMpsTraining))) from None


def explain(error: ValidationError, root: type[BaseModel]) -> list[str]:
    """Returns one sentence for each faulty field of a `root`. For an unknown field, it suggests the nearest name."""
    sentences: dict[str, str] = {}
    for item, sentence in zip(error.errors(), keys.describe(error), strict=True):
        path = ".".join(map(str, item["loc"]))
        if item["type"] == "extra_forbidden":
            parent = path.removesuffix(str(item["loc"][-1]))
            siblings = [parent + name for name in _field_names(root, item["loc"][:-1])]
            sentence = keys.unknown_key(path, siblings).replace("unknown key", "unknown field", 1)
        elif path == "metadata.name":
            sentence = f"{path} cannot be {item['input']!r:.80}: use up to 63 lower-case letters, digits and dashes."
        elif path.endswith((".constrained-int", ".constrained-str")):
            path = path.rpartition(".")[0]
            sentence = f"{path} cannot be {item['input']!r:.80}: use a quantity, such as 2, 500m or 20Gi."
        sentences[path] = sentence
    return list(sentences.values())


def _field_names(root: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    schema = root.model_json_schema()

    def resolved(node: dict[str, Any]) -> dict[str, Any]:
        node = node.get("anyOf", [node])[0]
        return dict(schema["$defs"][node["$ref"].rpartition("/")[2]]) if "$ref" in node else node

    node = schema
    for step in location:
        node = resolved(node["items"] if isinstance(step, int) else node["properties"][step])
    return list(node["properties"])


def _invalid(message: str) -> InputError:
    return InputError(Reason.INVALID_SPEC, message)


def check_sizes(arguments: list[str], variables: list[str]) -> None:
    """Raises InputError unless a container can be started with these arguments and NAME=VALUE variables."""
    sizes = [(len(word.encode(errors="replace")), word.partition("=")[0]) for word in (*arguments, *variables)]
    advice = "Put large data in a file, and ship it with --code or mount it with spec.pod.mounts."
    (largest, name), total = max(sizes), sum(size for size, _ in sizes)
    if largest > MAX_ARGUMENT_BYTES:
        raise _invalid(f"{name:.80} takes {largest:,} bytes, over the limit of {MAX_ARGUMENT_BYTES:,}. {advice}")
    if total > MAX_TOTAL_BYTES:
        raise _invalid(f"the keys and variables take {total:,} bytes, over the limit of {MAX_TOTAL_BYTES:,}. {advice}")


def check_request(request: Request, *, own_image: bool) -> None:
    """Raises InputError for a request that a pod's trainer would refuse.

    A run's own image may hold a newer trainer. The task's keys, and any that this release does not know, are then left
    to that trainer, and so is everything if the task or the simulator is unknown here.
    """
    if own_image and not names_are_known(request):
        return
    if own_image:
        known = keys.known_keys(find_algorithm(request.likely_algorithm()).groups)
        request = replace(request, overrides={key: value for key, value in request.overrides.items() if key in known})
    request.check()
    training = request.training
    if training.cuda_process_sharing and (obstacle := mps_obstacle(training, request.simulator_for(cuda=True))):
        raise _invalid(f"{obstacle}, or set processSharing: none.")
    if training.devices not in (None, [0]):
        raise _invalid("a run's pod has one GPU, so training.devices can name no other. Remove it.")


def names_are_known(request: Request) -> bool:
    try:
        find_task(request.task)
        if request.simulator:
            find_simulator(request.simulator)
    except InputError:
        return False
    return True


def passed_on(labels: Mapping[str, str], *, with_queue: bool) -> dict[str, str]:
    """Returns the labels to pass on. Kueue's go only to an object that Kueue is meant to manage."""
    left_out = _NEVER_PASSED_ON if with_queue else (*_NEVER_PASSED_ON, KUEUE_PREFIX)
    return {
        name: value
        for name, value in labels.items()
        if name == SWEEP_LABEL or not (name.startswith(left_out) or name in _JOB_CONTROLLERS_OWN)
    }
