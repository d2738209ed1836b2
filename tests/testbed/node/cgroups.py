"""A cgroup of the testbed's own, in which the kubelet makes its others. Version 2 has not been tried."""

import os
import time
from pathlib import Path

from tests.testbed.commands import run

_TOP = Path("/sys/fs/cgroup")
_NAME = "mpstrain-testbed"


def _hierarchies():
    """Each mounted one, with our place in it."""
    if (_TOP / "cgroup.controllers").exists():
        # A group that holds processes can have no children with controllers, so ours lies at the top.
        return {"": _TOP}
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        folder = _TOP / controllers.removeprefix("name=")
        if controllers and folder.is_dir():
            own = folder / path.lstrip("/")
            found[controllers] = own if own.is_dir() else folder
    return found


def create():
    """Returns the new groups, by their controllers."""
    groups = {controllers: parent / _NAME for controllers, parent in _hierarchies().items()}
    remove(groups)
    for controllers, group in groups.items():
        group.mkdir()
        if "cpuset" in controllers.split(","):
            for name in ("cpuset.cpus", "cpuset.mems"):
                (group / name).write_text((group.parent / name).read_text())
    return groups


def join(groups):
    for group in groups.values():
        (group / "cgroup.procs").write_text(str(os.getpid()))


def mount_inside(controller_lists):
    """Shows the new cgroup namespace's own root, so that nothing inside can reach the machine's groups."""
    if controller_lists == [""]:
        run("umount", "--lazy", _TOP)
        run("mount", "-t", "cgroup2", "cgroup2", _TOP)
        (_TOP / "node").mkdir()
        for pid in (_TOP / "cgroup.procs").read_text().split():
            if pid != "0":
                (_TOP / "node/cgroup.procs").write_text(pid)
        names = (_TOP / "cgroup.controllers").read_text().split()
        (_TOP / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in names))
        return
    run("umount", "--recursive", "--lazy", _TOP, check=False)
    run("mount", "-t", "tmpfs", "tmpfs", _TOP)
    for controllers in controller_lists:
        folder = _TOP / controllers.removeprefix("name=")
        folder.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        run("mount", "-t", "cgroup", "-o", options, "cgroup", folder)
        for alias in controllers.split(",") if "," in controllers else ():
            (_TOP / alias).symlink_to(folder)


def remove(groups):
    deadline = time.monotonic() + 30
    for group in groups.values():
        for folder, _, _ in os.walk(group, topdown=False):
            while True:
                try:
                    Path(folder).rmdir()
                    break
                except OSError:
                    # Its last processes are still on their way out.
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
