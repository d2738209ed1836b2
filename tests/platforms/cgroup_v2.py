"""Boots Debian's kernel under qemu, with cgroup v2 alone, and starts the testbed's node in it.

The guest has no network. It sees this machine's files, and keeps its own changes to them in memory.
"""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from tests.platforms.cgroup_v2_guest import PASSED
from tests.testbed import drivers, images, tools
from tests.testbed.cache import CACHE, REPOSITORY
from tests.testbed.commands import TestbedError, run, say

_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay", "bridge", "veth")
_NEEDED_BY_THOSE = ("virtio", "virtio_ring", "virtio_pci_*", "9pnet", "netfs", "fscache", "stp", "llc")
_INIT = """#!/bin/busybox sh
export PATH=/bin
/bin/busybox --install -s /bin
mkdir /proc /machine /changes /new
mount -t proc proc /proc
ip link set lo up
depmod
modprobe -a {modules}
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 machine /machine
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/machine,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 -o nsdelegate cgroup2 /new/sys/fs/cgroup
mount -t devtmpfs devtmpfs /new/dev
# containerd cannot keep its images on an overlay, so the guest has a cache of its own that links to the tools.
mount -t tmpfs tmpfs /new/mnt
mkdir /new/mnt/mpstrain-testbed
ln -s {cache}/tools {cache}/drivers /new/mnt/mpstrain-testbed/
export XDG_CACHE_HOME=/mnt PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
exec /bin/busybox switch_root /new /bin/sh -c {command}
"""


def check():
    # The guest can fetch nothing.
    tools.search_path()
    drivers.simulated_driver()
    drivers.real_driver(550)
    kernel = tools.debian_packages("kernel", "bookworm", "?reverse-depends(?exact-name(linux-image-amd64))")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        sandbox, console = Path(scratch, "sandbox.tar"), CACHE / "qemu-console.log"
        images.with_base()("push", "--quiet", images.SANDBOX, f"oci-archive:{sandbox}:{images.SANDBOX}")
        guest = shlex.join([sys.executable, "-m", "tests.platforms.cgroup_v2_guest", str(sandbox)])
        initrd = _initial_files(Path(scratch), kernel, f"cd {shlex.quote(str(REPOSITORY))} && {guest}")
        say(f"booting an emulated machine, which takes minutes. Its console is {console}")
        run(
            *("timeout", "30m", "qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", 2, "-m", "4G"),
            *("-nic", "none", "-display", "none", "-no-reboot", "-serial", f"file:{console}"),
            *("-kernel", next(kernel.glob("boot/vmlinuz-*")), "-initrd", initrd),
            *("-append", "console=ttyS0 quiet panic=-1 cgroup_no_v1=all mitigations=off"),
            *("-virtfs", "local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap"),
        )
    said = console.read_text(errors="replace")
    if PASSED not in said:
        raise TestbedError(f"the guest said:\n{said[-6000:]}")
    print(said[said.index(PASSED) :].splitlines()[0])


def _initial_files(scratch, kernel, command):
    root, (modules,) = scratch / "root", kernel.glob("lib/modules/*")
    for folder in (root / "bin", root / "lib/modules" / modules.name):
        folder.mkdir(parents=True)
    busybox = shutil.copy(tools.node_packages() / "usr/bin/busybox", root / "bin")
    for name in (*_MODULES, *_NEEDED_BY_THOSE):
        for module in modules.rglob(f"{name}.ko"):
            shutil.copy(module, root / "lib/modules" / modules.name)
    values = {"modules": " ".join(_MODULES), "cache": shlex.quote(str(CACHE)), "command": shlex.quote(command)}
    (root / "init").write_text(_INIT.format(**values))
    (root / "init").chmod(0o755)
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    run(busybox, "cpio", "-o", "-H", "newc", "-F", scratch / "initrd", input=names, cwd=root)
    return scratch / "initrd"
