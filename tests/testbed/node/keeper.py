"""Stays outside the node: starts it in new namespaces, and removes its cgroups when it has ended.

Arguments: the descriptor of a listening socket on the machine's loopback, and "tied" to end with the parent.
"""

import json
import os
import signal
import subprocess
import sys
import time

import psutil

from tests.testbed.node import cgroups, layout

NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc")


def main(listener, tied):
    parent, asked = os.getppid(), []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    groups = cgroups.create()
    try:
        init = (sys.executable, "-m", "tests.testbed.node.init", str(listener), json.dumps(groups, default=str))
        node = subprocess.Popen(
            ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", *init],
            pass_fds=[listener],
        )
        os.close(listener)
        while node.poll() is None and not (children := psutil.Process(node.pid).children()):
            time.sleep(0.01)
        (layout.STATE / "init.pid").write_text(str(children[0].pid))
        while node.poll() is None and not asked and not (tied and os.getppid() != parent):
            time.sleep(0.2)
        if node.poll() is None:
            # When its first process goes, the kernel ends every other in the namespace.
            children[0].kill()
        node.wait()
    finally:
        cgroups.remove(groups)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "tied")
