"""Creates the resources, and uploads the user's own code and a checkpoint to start from to their claims.

A submission that fails or is interrupted is withdrawn, so that it leaves nothing on the cluster.
"""

import contextlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object
from kubectl_mpstrain.code import check_own_task
from kubectl_mpstrain.upload import Archive, Source, start_from, upload
from mpstrain.api.spec import AWAITING_CODE, RUN_LABEL
from mpstrain.config.keys import invalid

log = logging.getLogger("mpstrain.kubectl")


def submit(
    kubectl: Kubectl, resources: list[Object], folder: Path | None, include: Sequence[Path], source: Source | None
) -> None:
    """Creates the resources. If they need files, an annotation holds their Jobs back until those are uploaded."""
    if include and not folder:
        raise invalid("--include has no effect without --code. Give both.")
    _refuse_files_of_another_run(resources[0]["spec"], folder, source)
    names = [resource["metadata"]["name"] for resource in resources]
    with contextlib.ExitStack() as files, contextlib.ExitStack() as undo:

        def new_file() -> IO[bytes]:
            return files.enter_context(tempfile.TemporaryFile())

        archives = [_pack_code(resources, folder, include, new_file())] if folder else []
        if source:
            archives += start_from(kubectl, source, resources, new_file)
        if archives:
            for resource in resources:
                resource["metadata"]["annotations"][AWAITING_CODE] = "true"
        kubectl.create(resources, "--dry-run=server")
        undo.callback(_withdraw, kubectl, names)
        kubectl.create(resources)
        if archives:
            upload(kubectl, resources, archives)
            kubectl.run("annotate", TRAININGS, *names, f"{AWAITING_CODE}-")
        undo.pop_all()


def _refuse_files_of_another_run(spec: Object, folder: Path | None, source: Source | None) -> None:
    """A resource that was read back from a cluster names files on its own claim, which a new claim will not have."""
    if "claimName" in spec.get("storage", {}):
        return
    if "code" in spec and not folder:
        raise invalid("spec.code names code on another run's claim. Ship it again with --code.")
    starts = [part["initFrom"] for part in (spec, *spec.get("members", ())) if "initFrom" in part]
    if any("claimName" not in start for start in starts) and not source:
        raise invalid("spec.initFrom names a checkpoint on another run's claim. Give --from again.")


def _pack_code(resources: list[Object], folder: Path, include: Sequence[Path], file: IO[bytes]) -> Archive:
    # This needs pathspec, which is optional.
    from kubectl_mpstrain import code

    files, kept_home = code.shipped(folder, include)
    if kept_home:
        log.info(
            "not shipped, as hidden or a link to elsewhere, unless --include names it: %s", code.listing(kept_home)
        )
    check_own_task(resources, code.import_root(folder), files)
    sha256 = code.pack(files, file)
    log.info("code: %d files, %.1f MB, SHA-256 %s", len(files), file.tell() / 1e6, sha256)
    log.info("shipping: %s", code.listing(files))
    for resource in resources:
        resource["spec"]["code"] = {"sha256": sha256}
    return Archive(file, "code", sha256)


def _withdraw(kubectl: Kubectl, names: list[str]) -> None:
    """Deletes the resources and their claims. The names are fresh, so those claims hold no results."""
    kubectl.delete(TRAININGS, *names)
    claims = kubectl.get("pvc", selector=f"{RUN_LABEL} in ({','.join(names)})")
    kubectl.delete("pvc", *(claim["metadata"]["name"] for claim in claims))
    log.info("nothing was submitted")
