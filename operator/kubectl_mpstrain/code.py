"""Checks and packs the folder given to `submit --code`, so that a user's own task runs without an image build.

A mistake in the task shows here, before the run waits for a GPU. The archive's hash depends on the files' names and
contents alone, and names the folder that holds them on the claim.
"""

import collections
import contextlib
import gzip
import hashlib
import logging
import os
import sys
import tarfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from kubectl_mpstrain.client import Object, printable
from mpstrain.api.spec import names_are_known, parse_resource
from mpstrain.config import keys
from mpstrain.config.keys import invalid
from mpstrain.config.registry import find_task
from mpstrain.run import layout

log = logging.getLogger("mpstrain.kubectl")

try:
    from pathspec import GitIgnoreSpec
except ModuleNotFoundError:
    raise invalid("--code needs the package pathspec. Install mpstrain with its kubectl extra.") from None

MAX_BYTES = 2**30
_MOST_LISTED = 30
_IGNORE_FILES = (".gitignore", ".mpstrainignore")
_ALWAYS_IGNORED = GitIgnoreSpec.from_lines([".git", "__pycache__/", "*.pyc", ".*_cache/", ".DS_Store", *_IGNORE_FILES])
# A folder with one of these is a virtual environment or a run directory.
_NOT_CODE = ("pyvenv.cfg", layout.CONFIG)

Rules = list[tuple[Path, GitIgnoreSpec]]


class Shipment(NamedTuple):
    # The files go by their names on the cluster.
    files: dict[str, Path]
    # These are hidden, or are links that lead outside the folder or to something hidden. Secrets are kept so.
    kept_home: list[str]


def import_root(folder: Path) -> Path:
    """Returns the folder that must be on Python's path: this one, or its parent if it is itself a package."""
    folder = folder.resolve()
    if not folder.is_dir():
        raise invalid(f"--code {folder} is not a folder.")
    return folder.parent if (folder / "__init__.py").exists() else folder


def shipped(folder: Path, include: Sequence[Path] = ()) -> Shipment:
    """Ignore files apply as they do in git. `include` names what goes all the same, from the folder."""
    root, folder = import_root(folder), folder.resolve()
    named = {Path(os.path.normpath(folder / path)) for path in include}
    for path in named:
        if not (path.exists() and folder in path.parents):
            raise invalid(f"--include names {path}, which is not in {folder}. Give a path from that folder.")
    top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
    rules = [(folder, _ALWAYS_IGNORED)]
    rules += [rule for parent in reversed(folder.parents) if parent.is_relative_to(top) for rule in _rules_in(parent)]
    kept_home: list[Path] = []
    found = [*_walk(folder, folder, rules, (), kept_home)]
    for path in named:
        found += _walk(path, path.resolve(), [(path, _ALWAYS_IGNORED)], (), kept_home) if path.is_dir() else [path]
    files = {path.relative_to(root).as_posix(): path for path in sorted(found)}
    for path in files.values():
        if not os.access(path, os.R_OK):
            raise invalid(f"--code cannot read {path}. Mend its mode, or list it in .mpstrainignore.")
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) > MAX_BYTES:
        raise invalid(
            f"--code {folder} holds {sum(sizes.values()):,} bytes, over the limit of {MAX_BYTES:,}; the largest "
            f"file is {max(sizes, key=sizes.__getitem__)}. List data in .mpstrainignore, and mount it from a claim."
        )
    return Shipment(files, sorted({path.relative_to(folder).as_posix() for path in set(kept_home) - named}))


def listing(names: Collection[str]) -> str:
    """Names them all, or else each one at the top, with the number of files that it holds."""
    if len(names) <= _MOST_LISTED:
        return printable(", ".join(names))
    shared = os.path.commonpath(list(names))
    tops = collections.Counter(
        PurePosixPath(shared, PurePosixPath(name).relative_to(shared).parts[0]) for name in names
    )
    return printable(", ".join(str(top) if str(top) in names else f"{top}/ ({count})" for top, count in tops.items()))


def pack(files: dict[str, Path], out: IO[bytes]) -> str:
    """Writes the files to `out` as a gzipped tar archive, and returns its SHA-256."""
    with (
        gzip.GzipFile("", "wb", 1, out, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        for name, path in files.items():
            member, found = tarfile.TarInfo(name), path.stat()
            member.size, member.mode = found.st_size, 0o755 if found.st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                archive.addfile(member, file)
    out.seek(0)
    digest: str = hashlib.file_digest(out, "sha256").hexdigest()  # type: ignore[call-overload]
    return digest


def _rules_in(folder: Path) -> Rules:
    texts = [(folder / name).read_text("utf-8-sig", "replace") for name in _IGNORE_FILES if (folder / name).is_file()]
    return [(folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _walk(folder: Path, top: Path, rules: Rules, ancestors: tuple[Path, ...], kept_home: list[Path]) -> Iterator[Path]:
    """Yields the files that no rule ignores. It follows the links that stay below `top`."""
    rules, ancestors = rules + _rules_in(folder), (*ancestors, folder.resolve())
    for path in sorted(folder.iterdir()):
        suffix = "/" if path.is_dir() else ""
        verdicts = [spec.check_file(path.relative_to(base).as_posix() + suffix).include for base, spec in rules]
        # The nearest rule that matches decides, as in git.
        if next((verdict for verdict in reversed(verdicts) if verdict is not None), False):
            continue
        target = Path(os.path.realpath(path))
        is_safe = target.is_relative_to(top) and not any(part.startswith(".") for part in target.relative_to(top).parts)
        if path.name.startswith(".") or not is_safe:
            kept_home.append(path)
        elif path.is_file():
            yield path
        elif suffix and target not in ancestors and not any((path / name).exists() for name in _NOT_CODE):
            yield from _walk(path, top, rules, ancestors, kept_home)


def check_own_task(resources: list[Object], folder: Path, files: dict[str, Path]) -> None:
    """Raises InputError if a task's module is not among `files`, or its factory refuses the `env.*` keys."""
    for spec in (spec for resource in resources for spec in parse_resource(resource).spec.trainers().values()):
        request = spec.request()
        if not names_are_known(request) or not find_task(request.task).needs_own_code:
            continue
        module = request.task.partition(":")[0].replace(".", "/")
        if not {f"{module}.py", f"{module}/__init__.py"} & files.keys():
            raise invalid(
                f"--code {folder} ships no {module}.py, which {request.task} needs. Is it ignored, a link, or in src/?"
            )
        # This imports torch, which takes seconds and which no other command of the plugin needs.
        from mpstrain.tasks.own import check_factory

        sys.path.insert(0, str(folder))
        try:
            with contextlib.redirect_stdout(sys.stderr):
                check_factory(request.task, keys.under("env", request.overrides))
        except SyntaxError as error:
            raise invalid(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
        except (ImportError, OSError, RuntimeError) as error:
            log.warning("the env.* keys stay unchecked, because the task cannot be imported here: %s", error)
            return
