"""Names the files in a run directory."""

from pathlib import Path

from mpstrain.config.keys import invalid

CONFIG = "run_config.json"
SUMMARY = "run_summary.json"
EARLIER_SUMMARY = "run_summary.earlier.json"
CHECKPOINTS = "checkpoints"
BEST_POLICY = "best_policy.safetensors"
ONNX = "policy.onnx"
BEST_ONNX = "best_policy.onnx"
DESCRIPTION = "policy.json"
VIDEO = "play.mp4"
ROBUSTNESS = "robustness.json"
# This folder holds copies of the model, the clips and the user's source.
INPUTS = "inputs"
# Either of these may turn out to be the best policy: the peak of training, and the winner of an earlier evaluation.
CANDIDATES = "candidates"
PEAK_POLICY, EVALUATED_POLICY = f"{CANDIDATES}/peak.safetensors", f"{CANDIDATES}/evaluated.safetensors"
NAN_DUMP = "nan_dump.npz"
LOG = "mpstrain.log"
EVENTS = "events.out.tfevents.*.mpstrain"
# A pack's directory has this file, its log, and a run directory for each member.
MEMBERS = "members.json"
# These files lie inside a checkpoint.
MANIFEST = "manifest.json"
STATE = "state.safetensors"
POLICY = "policy.safetensors"
REPLAY = "replay.bin"
# Beside its weights, a policy's file has this tensor.
POLICY_OBSERVATIONS = "observations"


def checkpoints(directory: Path) -> list[Path]:
    """Returns the run's checkpoints, with the newest first."""
    return sorted((directory / CHECKPOINTS).glob("iteration-" + "[0-9]" * 9), reverse=True)


def is_run(directory: Path) -> bool:
    return (directory / CONFIG).exists() or (directory / SUMMARY).exists()


def run_of(file: Path) -> Path | None:
    """Returns the run directory that a policy's file lies in, unless it has been taken out."""
    return next(filter(is_run, file.resolve().parents[:3]), None)


def require_run(directory: Path) -> None:
    if not is_run(directory):
        raise invalid(f"{directory} is not a run directory: it has no {CONFIG}. Give the path of training.log_dir.")
