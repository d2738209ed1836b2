"""The node's first process: it builds the node's own view of the machine, and keeps its programs running."""

import asyncio
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

from tests.testbed import tools
from tests.testbed.commands import run
from tests.testbed.node import cgroups, layout, programs
from tests.testbed.node.relay import Relay

# The kubelet would set these for the whole machine. It is shown files that hold them already.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def isolate(groups):
    socket.sethostname(layout.NAME)
    run("mount", "--make-rshared", "/")
    cgroups.enter(groups)
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    cgroups.mount_inside(list(groups))
    mount_own_files(layout.FIRST)


def mount_own_files(node):
    for folder in ("/run", "/var/log"):
        run("mount", "-t", "tmpfs", "tmpfs", folder)
    # On disk, because a pod's emptyDir would otherwise count as its memory.
    (node.folder / "lib").mkdir(parents=True)
    run("mount", "--bind", node.folder / "lib", "/var/lib")
    for name, value in _KERNEL_SETTINGS.items():
        shown = Path("/run", name.replace("/", "."))
        shown.write_text(f"{value}\n")
        run("mount", "--bind", shown, f"/proc/sys/{name}")


def make_network():
    """There is no route out. The only Service is the API server's, so it simply has that address."""
    ip = (tools.node_packages() / "usr/bin/busybox", "ip")
    run(*ip, "link", "set", "lo", "up")
    run(*ip, "link", "add", "cni0", "type", "bridge")
    # A bridge with no address of its own takes its ports', and pods would lose it as others come and go.
    run(*ip, "link", "set", "cni0", "address", "02:00:00:00:00:01")
    run(*ip, "address", "add", f"{layout.ADDRESS}/{layout.POD_RANGE.partition('/')[2]}", "dev", "cni0")
    run(*ip, "address", "add", f"{layout.API_ADDRESS}/32", "dev", "lo")
    run(*ip, "link", "set", "cni0", "up")


def supervise(commands):
    def start(name):
        output = (
            os.POSIX_SPAWN_OPEN,
            1,
            layout.STATE / f"logs/{name}.log",
            os.O_WRONLY | os.O_CREAT | os.O_APPEND,
            0o644,
        )
        words = [str(word) for word in commands[name]]
        pid = os.posix_spawnp(words[0], words, os.environ, file_actions=[output, (os.POSIX_SPAWN_DUP2, 1, 2)])
        (layout.STATE / f"{name}.inner-pid").write_text(str(pid))
        return pid

    running = {start(name): name for name in commands}
    while True:
        if name := running.pop(os.wait()[0], None):
            time.sleep(0.5)
            running[start(name)] = name


def main(listener, groups):
    os.set_inheritable(listener, False)
    os.environ["PATH"] = tools.search_path()
    isolate(groups)
    make_network()
    relay = Relay().serve(socket.socket(fileno=listener))
    threading.Thread(target=asyncio.run, args=(relay,), daemon=True).start()
    supervise(programs.configure())


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
