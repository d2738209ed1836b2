"""A cgroup of the testbed's own, in which the kubelet makes its others. It can be of version 1 or 2."""

import ctypes
import os
import time
from pathlib import Path

from tests.testbed.commands import run

_TOP = Path("/sys/fs/cgroup")
_NEW_CGROUP_NAMESPACE = 0x02000000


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


def create(name="mpstrain-testbed"):
    """Returns the new groups, by their controllers."""
    groups = {controllers: parent / name for controllers, parent in _hierarchies().items()}
    remove(groups)
    if "" in groups:
        _pass_controllers_down(_TOP)
    for controllers, group in groups.items():
        group.mkdir()
        if "cpuset" in controllers.split(","):
            for file in ("cpuset.cpus", "cpuset.mems"):
                (group / file).write_text((group.parent / file).read_text())
    return groups


def enter(groups):
    """Moves this process alone into the groups, and makes them the root of a new cgroup namespace.

    On version 2, any other process that stayed in the group would keep it from passing its controllers down.
    """
    for group in groups.values():
        Path(group, "cgroup.procs").write_text(str(os.getpid()))
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_CGROUP_NAMESPACE):
        raise OSError(ctypes.get_errno(), "cannot make a cgroup namespace")


def make_inside(path):
    """Makes a group in each hierarchy that `mount_inside` has mounted."""
    for top in [_TOP] if (_TOP / "cgroup.controllers").exists() else _TOP.iterdir():
        (top / path.lstrip("/")).mkdir(exist_ok=True)


def _pass_controllers_down(group):
    names = (group / "cgroup.controllers").read_text().split()
    (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in names))


def mount_inside(controller_lists):
    """Mounts the cgroup namespace's own root, so that nothing inside can reach the machine's groups."""
    run("umount", "--recursive", "--lazy", _TOP, check=False)
    if controller_lists == [""]:
        run("mount", "-t", "cgroup2", "cgroup2", _TOP)
        (_TOP / "node").mkdir()
        (_TOP / "node/cgroup.procs").write_text(str(os.getpid()))
        _pass_controllers_down(_TOP)
        return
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
