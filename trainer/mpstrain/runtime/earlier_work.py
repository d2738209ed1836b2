"""Finds out what earlier attempts have left in a run directory, so that it is resumed and never overwritten."""

from pathlib import Path

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Summary
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig

_RESULTS = (run_files.BEST_POLICY, run_files.ONNX, run_files.DESCRIPTION)


def stored_config(directory: Path | None) -> RunConfig | None:
    """Returns the configuration of the checkpoints that are there, if any are."""
    if directory and run_files.checkpoints(directory):
        return run_files.read(RunConfig, directory / run_files.CONFIG)
    return None


def refuse_to_start_over(directory: Path) -> None:
    """Raises InputError for a directory that has results and no checkpoint to go on from.

    An attempt that ended before its first checkpoint leaves only its configuration, metrics and summary, and the next
    may start afresh.
    """
    if run_files.checkpoints(directory):
        return
    found = [name for name in _RESULTS if (directory / name).is_file()]
    found += [path.relative_to(directory).as_posix() for path in (directory / run_files.CHECKPOINTS).glob("[!.]*")]
    found += [name for name in (run_files.SUMMARY, run_files.EARLIER_SUMMARY) if _tells_of_results(directory / name)]
    if (directory / run_files.CONFIG).exists() and not run_files.read_if_sound(RunConfig, directory / run_files.CONFIG):
        found.append(run_files.CONFIG)
    if found:
        raise InputError(
            Reason.CHECKPOINT_UNREADABLE,
            f"{directory} holds earlier work ({', '.join(found[:4])}) but no checkpoint to go on from, and starting "
            f"over would overwrite it. Put its {run_files.CHECKPOINTS}/ back, or choose another training.log_dir.",
        )


def set_summary_aside(directory: Path) -> None:
    """A new attempt may be killed before it writes its own summary, and the old one must not stand for it then."""
    path = directory / run_files.SUMMARY
    summary = run_files.read_if_sound(Summary, path)
    if summary and not summary.completed_iterations:
        # An attempt that never trained must not displace the evidence of the one that did the work.
        path.unlink()
    elif path.exists():
        path.replace(directory / run_files.EARLIER_SUMMARY)


def _tells_of_results(path: Path) -> bool:
    """A summary that cannot be read counts too, since it may be another program's."""
    summary = run_files.read_if_sound(Summary, path)
    return bool(summary.policy_sha256 or summary.status == "completed") if summary else path.exists()
