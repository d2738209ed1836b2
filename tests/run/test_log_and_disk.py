"""The log in the run directory, and how a full disk is told from other failures."""

import errno
import logging
import os
import shutil
from types import SimpleNamespace

import pytest

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.run.directory import logging_to
from mpstrain.training.outcome import failure_of
from tests.programs import last_report, mpstrain, training

TALKS = """
import os
from mpstrain.tasks.pendulum import Pendulum

def task(context):
    os.write(1, b"from C code \\xff\\n")
    return Pendulum(context)
"""


def test_the_log_has_every_attempt_with_what_the_task_printed(tmp_path):
    (tmp_path / "talks.py").write_text(TALKS)
    for iterations in (10, 20):
        words = training(tmp_path / "run", {"algo.max_iterations": iterations}, task="talks:task")
        done = mpstrain(*words, "--report-file=report.json", cwd=tmp_path)
    text = (tmp_path / "run/mpstrain.log").read_text()
    for words in ("completed 10 iterations", "COLLECTOR from C code \\xff", "completed 20 iterations"):
        assert words in text
    assert ("from C code" in done.stderr, done.stdout) == (True, "")
    assert last_report(tmp_path / "report.json")["first_iteration"] == 10


def test_a_flood_of_output_takes_a_bounded_amount_of_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("mpstrain.run.directory._MAX_BYTES", 1000)
    with logging_to(tmp_path) as output:
        os.write(output, b"a line\n" * 200 + b"the last\n")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2000
    assert (tmp_path / "mpstrain.log").read_text().endswith("the last\n")


def test_a_log_that_cannot_be_written_costs_nothing_else(tmp_path, capsys):
    (tmp_path / "mpstrain.log").symlink_to("/dev/full")
    with logging_to(tmp_path):
        logging.getLogger("mpstrain").warning("something")
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reason", "code", "free", "is_full"),
    [
        (Reason.STORAGE_FAILED, errno.ENOSPC, 10**7, True),
        (Reason.STORAGE_FAILED, errno.EDQUOT, 10**12, True),
        (Reason.COLLECTOR_FAILED, None, 0, True),
        (Reason.STORAGE_FAILED, errno.ENOSPC, 10**12, None),
        (Reason.STORAGE_FAILED, errno.EIO, 10**7, None),
        (Reason.MPS_LOST, None, 0, None),
    ],
)
def test_a_disk_counts_as_full_only_if_another_attempt_would_fail_alike(
    tmp_path, monkeypatch, reason, code, free, is_full
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    error = MpstrainError(reason, "it failed")
    error.__context__ = code and OSError(code, "")
    failure = failure_of(error, tmp_path, 10**9)
    assert (failure.disk_full, "1,000,000,000 bytes" in failure.message) == (is_full, bool(is_full))
