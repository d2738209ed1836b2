"""Takes a run directory for one writer, and decides whether what it holds may be resumed."""

import fcntl
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mpstrain import __version__
from mpstrain.contract.config import keys
from mpstrain.contract.config.settings import TrainConfig, TrainRequest
from mpstrain.contract.report.errors import InputError, MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig

# Under `training.`, only these keys change what is learned. Under `algo.`, all do but those in _NOT_LEARNING.
_LEARNING = ("training.env_steps_per_sync", "training.nan_guard.enabled")
_NOT_LEARNING = (
    "algo.max_iterations",
    "algo.save_interval",
    "algo.save_interval_s",
    "algo.algo_params.use_compile",
    "algo.algo_params.precision",
)


@contextmanager
def claimed(config: TrainConfig) -> Iterator[Path]:
    """Locks the run directory and yields it. The lock ends with the process, so a killed run never blocks the next."""
    path = Path(config.training.log_dir or "runs").expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        if config.training.log_dir is None:
            name = "".join(c if c.isalnum() else "-" for c in f"{config.task}-{config.algorithm}")
            path = Path(tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-", dir=path))
            path.chmod(path.parent.stat().st_mode & 0o777)
        lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise InputError(
            Reason.STORAGE_FAILED,
            f"cannot write to {path}: {error.strerror}. Choose another training.log_dir.",
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # This is no InputError, because the other writer may be this run's last pod, still on its way out.
            raise MpstrainError(
                Reason.RUN_DIRECTORY_BUSY,
                f"another trainer is writing to {path}. Stop it, or choose another training.log_dir.",
            ) from None
        yield path
    finally:
        os.close(lock)


def settle(request: TrainRequest, directory: Path, simulator: str, *, gpu: bool) -> RunConfig:
    """Returns the request with every key filled in. Raises InputError if it differs from what is to be resumed."""
    # The algorithm's file imports torch, which a run may not do before its probe.
    from mpstrain.algorithms.building import recipe

    defaults = recipe(request.task, request.algorithm, simulator, gpu=gpu)
    stored = run_files.read(RunConfig, directory / run_files.CONFIG) if run_files.checkpoints(directory) else None
    if stored:
        asked = {"algorithm": request.algorithm.lower(), "task": request.task, "simulator": simulator}
        _refuse_changes(directory, {name: getattr(stored, name) for name in asked}, asked)
        # What the user left to the recipe stays as it was, on another device or in a later release.
        # Only the pipeline is chosen again, since it follows from the device and changes nothing but speed.
        chosen_again = (*stored.given, "training.replay_pipeline")
        defaults |= {key: value for key, value in stored.values.items() if key not in chosen_again}
    if "algo.save_interval" in request.overrides:
        defaults.pop("algo.save_interval_s", None)
    config = request.config(defaults)
    if stored:
        _refuse_changes(directory, _learning(stored.config()), _learning(config))
    return RunConfig(
        mpstrain_version=__version__,
        run_id=stored.run_id if stored else secrets.token_hex(8),
        algorithm=config.algorithm,
        task=config.task,
        simulator=simulator,
        given=list(request.overrides),
        values=config.values(),
    )


def _learning(config: TrainConfig) -> dict[str, object]:
    options = config.task_options()
    env = options.model_dump(mode="json") if options else keys.keyword_arguments(config.env)
    return keys.flatten({"env": env}) | {
        key: value
        for key, value in config.values().items()
        if key in _LEARNING or (key.startswith("algo.") and key not in _NOT_LEARNING)
    }


def _refuse_changes(directory: Path, stored: Mapping[str, object], asked: Mapping[str, object]) -> None:
    changes = [
        f"{key} was {keys.as_text(stored.get(key))} and is now {keys.as_text(asked.get(key))}"
        for key in sorted({*stored, *asked})
        if stored.get(key) != asked.get(key)
    ]
    if changes:
        raise InputError(
            Reason.CONFIG_MISMATCH,
            f"{directory} holds a checkpoint of another configuration: {'; '.join(changes)}. Put those back to "
            "resume, or choose another training.log_dir; training.init_from can start it from this one.",
        )
