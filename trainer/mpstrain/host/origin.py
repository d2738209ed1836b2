"""Records where a run was started, so that its relative paths and its own code mean the same from anywhere."""

import os
from pathlib import Path
from typing import Self

from mpstrain.contract.report.evidence import Record


class Origin(Record):
    working_directory: str
    python_path: tuple[str, ...] = ()

    @classmethod
    def here(cls) -> Self:
        entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return cls(working_directory=str(Path.cwd()), python_path=tuple(map(absolute, entries)))

    def exists(self) -> bool:
        return os.access(self.working_directory, os.X_OK)

    def find(self, file: str) -> str:
        """Returns a recorded file's path. If its project has moved, as from a cluster, it is looked for here."""
        if Path(file).is_relative_to(self.working_directory) and not os.access(file, os.F_OK):
            here = Path.cwd() / Path(file).relative_to(self.working_directory)
            return str(here) if here.exists() else file
        return file


def absolute(path: str) -> str:
    """Resolves the folder but keeps the name, since a model that is a link has its meshes beside the link."""
    given = Path(path).expanduser()
    return str(given.parent.resolve() / given.name)
