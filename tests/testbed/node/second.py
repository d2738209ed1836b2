"""A second node, with no GPU. It has its own kubelet, containerd, files and processes, in the first node's network.

The first node starts it in namespaces of its own while the file `layout.SECOND_WANTED` exists.
"""

import shutil
import socket

from tests.testbed.commands import run
from tests.testbed.node import cgroups, init, layout, programs


def borrow_images(store):
    """Links to the first node's unpacked images, which saves minutes and gigabytes. Only the databases are copied."""
    run("cp", "--archive", "--link", layout.FIRST.image_store, store)
    for database in store.glob("*/*.db"):
        database.unlink()
        shutil.copy(layout.FIRST.image_store / database.relative_to(store), database)


def main():
    node = layout.SECOND
    shutil.rmtree(node.folder, ignore_errors=True)
    node.folder.mkdir()
    socket.sethostname(node.name)
    run("mount", "--make-rshared", "/")
    init.mount_own_files(node)
    cgroups.make_inside(node.cgroup_root)
    borrow_images(node.image_store)
    init.supervise({f"{node.name}-{name}": command for name, command in programs.node_programs(node).items()})


if __name__ == "__main__":
    main()
