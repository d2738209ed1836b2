"""Creates runs, with the user's own code on their claims. If it is interrupted, it leaves nothing."""

import contextlib
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.registry import find_task
from mpstrain.contract.resource.pod import RUNS_DIR
from mpstrain.contract.resource.spec import AWAITING_CODE, RUN_LABEL, parse_resource
from mpstrain.contract.resource.status import Output, Status
from mpstrain_operator.kubectl.client import RUNS, Kubectl, failure
from mpstrain_operator.kubectl.fetch import locate
from mpstrain_operator.kubectl.helper import helper
from mpstrain_operator.objects import Object

log = logging.getLogger("mpstrain.kubectl")

_OPERATOR_S = 60


def source_of(kubectl: Kubectl, name: str, *, weights_only: bool) -> Object:
    """`spec.initFrom` for the run with that name."""
    outputs = locate(kubectl, [name], None)
    if len(outputs) > 1:
        raise invalid(f"several deleted runs were called {name}. Give one of {', '.join(o.path for o in outputs)}.")
    if kubectl.get(RUNS, name) and not outputs[0].last_checkpoint:
        raise invalid(f"{name} has written no checkpoint yet. Wait for one, or suspend it, which writes one.")
    return {"claimName": outputs[0].claim_name, "path": outputs[0].path, "weightsOnly": weights_only}


def submit(kubectl: Kubectl, runs: list[Object], folder: Path | None) -> None:
    names = [run["metadata"]["name"] for run in runs]
    with tempfile.TemporaryFile() as archive, contextlib.ExitStack() as undo:
        if folder:
            from mpstrain_operator.kubectl import code

            files = code.shipped(folder)
            _check_own_task(runs, code.import_root(folder), files)
            sha256 = code.pack(files, archive)
            log.info("code: %d files, %.1f MB, SHA-256 %s", len(files), archive.tell() / 1e6, sha256)
            for run in runs:
                run["spec"]["code"] = {"sha256": sha256}
                run["metadata"]["annotations"][AWAITING_CODE] = "true"
        elif "code" in runs[0]["spec"] and "claimName" not in runs[0]["spec"].get("storage", {}):
            raise invalid("spec.code names code on another run's claim. Ship it again with --code.")
        kubectl.create(runs, "--dry-run=server")
        undo.callback(_withdraw, kubectl, names)
        kubectl.create(runs)
        if folder:
            outputs = {output.claim_name: (output, run) for run in runs if (output := _output(kubectl, run))}
            for output, run in outputs.values():
                _upload(kubectl, output, run, archive)
            kubectl.run("annotate", RUNS, *names, f"{AWAITING_CODE}-")
        undo.pop_all()


def _check_own_task(runs: list[Object], folder: Path, files: dict[str, Path]) -> None:
    for config in (parse_resource(run).spec.request().config() for run in runs):
        if not find_task(config.task).needs_own_code:
            continue
        module = config.task.partition(":")[0].replace(".", "/")
        if not {f"{module}.py", f"{module}/__init__.py"} & files.keys():
            raise invalid(
                f"--code {folder} ships no {module}.py, which {config.task} needs. Is it ignored, or in src/?"
            )
        from mpstrain.tasks.own import check_factory

        sys.path.insert(0, str(folder))
        try:
            with contextlib.redirect_stdout(sys.stderr):
                check_factory(config.task, config.env)
        except SyntaxError as error:
            raise invalid(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
        except (ImportError, OSError, RuntimeError) as error:
            log.warning("the env.* keys stay unchecked, because the task cannot be imported here: %s", error)
            return


def _output(kubectl: Kubectl, run: Object) -> Output:
    name, deadline = run["metadata"]["name"], time.monotonic() + _OPERATOR_S
    while True:
        status = Status.model_validate(next(iter(kubectl.get(RUNS, name)), {}).get("status", {}))
        if status.output and status.output.claim_name and kubectl.get("pvc", status.output.claim_name):
            return status.output
        if status.final or time.monotonic() > deadline:
            said = f"{status.reason}: {status.message}" if status.phase else "Does the operator watch this namespace?"
            raise failure(f"{name} got no claim for its code. {said}")
        time.sleep(0.3)


def _upload(kubectl: Kubectl, output: Output, run: Object, archive: IO[bytes]) -> None:
    log.info("uploading to claim %s", output.claim_name)
    sha256, size = run["spec"]["code"]["sha256"], archive.seek(0, 2)
    with helper(kubectl, output, parse_resource(run).spec.pod) as call:
        archive.seek(0)
        words = [*call, "receive", f"{RUNS_DIR}/code/{sha256}", str(size), sha256]
        done = subprocess.run(words, stdin=archive, capture_output=True, text=True)
    if done.returncode:
        raise failure(f"the upload failed: {done.stderr}")


def _withdraw(kubectl: Kubectl, names: list[str]) -> None:
    """The claims that carry these fresh names were made a moment ago, and hold no results."""
    kubectl.delete(RUNS, *names)
    claims = kubectl.get("pvc", selector=f"{RUN_LABEL} in ({','.join(names)})")
    kubectl.delete("pvc", *(claim["metadata"]["name"] for claim in claims))
    log.info("nothing was submitted")
