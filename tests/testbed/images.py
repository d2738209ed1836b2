"""Builds the images with no engine and no registry, into a folder that the node loads them from.

The folder is an OCI layout of uncompressed layers. After a change to the source, only the last layer
of each image is built, exported and loaded.
"""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.testbed import builder, debian, tools
from tests.testbed.cache import CACHE, REPOSITORY, digest, locked
from tests.testbed.commands import run, say, taking_long

REGISTRY = "testbed.invalid"
SANDBOX = f"{REGISTRY}/busybox:static"
LAYOUT = CACHE / "images/layout"
BASE_PACKAGES = "ca-certificates,libpython3-dev,python3,python3-venv"
BASE = f"{REGISTRY}/python:{digest(BASE_PACKAGES)}"
REFERENCE = "org.opencontainers.image.ref.name"


def reference(image, tag):
    return f"{REGISTRY}/mpstrain-{image}:{tag}"


def build():
    """Bring the layout up to date with the checkout, and return the images' tag."""
    tag = digest(BASE, builder.arguments(), *_sources())
    wanted = {image: reference(image, tag) for image in builder.IMAGES}
    with locked("images"):
        if {*wanted.values(), SANDBOX} <= {entry["annotations"][REFERENCE] for entry in index()}:
            return tag
        buildah = with_base()
        say("the trainer's image has gigabytes of libraries, which take many minutes the first time")
        with taking_long("building the images"), ThreadPoolExecutor() as pool:
            # The stage that all three share. Its tag keeps its layers from being pruned.
            buildah.build("mps", f"{REGISTRY}/source", "--target=source")
            list(pool.map(lambda image: buildah.build(image, reference(image, "latest")), wanted))
        LAYOUT.mkdir(parents=True, exist_ok=True)
        exports = {reference(image, "latest"): name for image, name in wanted.items()}
        with taking_long("exporting the images"):
            for source, name in (exports | {SANDBOX: SANDBOX}).items():
                buildah("push", "--quiet", "--disable-compression", source, f"oci:{LAYOUT}:{name}")
        buildah("rmi", "--prune")
        _keep_only({*wanted.values(), SANDBOX})
    return tag


def with_base():
    """The testbed's own buildah, with a base image made on this machine."""
    prefix = tools.container_tools()
    command = (
        # In its own namespaces, an interrupted build leaves no mount and no process.
        *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
        *("env", f"CONTAINERS_HELPER_BINARY_DIR={tools.build_packages() / 'usr/lib/podman'}"),
        prefix / "bin/buildah",
        f"--root={CACHE / 'images/store'}",
        f"--runroot={CACHE / 'images/run'}",
        "--storage-driver=overlay",
    )
    policy = [f"--signature-policy={prefix / 'etc/containers/policy.json'}"]
    flags = dict.fromkeys(("from", "commit", "push"), policy)
    flags["build"] = [*policy, "--layers", "--isolation=chroot", "--pull=never"]
    # buildah would raise these, which a machine may forbid.
    for name, limit in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        flags["build"].append("--ulimit={}={}:{}".format(name, *resource.getrlimit(limit)))
    buildah = builder.Builder(command, flags, defaults={"BASE": BASE})
    present = buildah("images", "--format={{.Name}}:{{.Tag}}").split()
    if BASE not in present:
        _from_files(buildah, BASE, _debian_with_python, "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin")
    if SANDBOX not in present:
        _from_files(buildah, SANDBOX, _busybox, '--entrypoint=["/bin/sleep","inf"]', "--user=65535")
    return buildah


def index():
    path = LAYOUT / "index.json"
    return json.loads(path.read_text())["manifests"] if path.exists() else []


def blob(name):
    return LAYOUT / "blobs" / name.replace(":", "/")


def _sources():
    yield from (REPOSITORY / name for name in ("pyproject.toml", "README.md", ".dockerignore"))
    for folder in ("images", "operator", "trainer"):
        for path in sorted((REPOSITORY / folder).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts and path.suffix != ".sh":
                yield from (str(path.relative_to(REPOSITORY)), path)


def _keep_only(names):
    entries = [entry for entry in index() if entry["annotations"][REFERENCE] in names]
    (LAYOUT / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
    used = set()
    for entry in entries:
        manifest = json.loads(blob(entry["digest"]).read_text())
        used |= {blob(part["digest"]) for part in (entry, manifest["config"], *manifest["layers"])}
    for path in set(LAYOUT.glob("blobs/*/*")) - used:
        path.unlink()


def _from_files(buildah, name, make_files, *configuration):
    scratch = CACHE / "images/scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    container = buildah("from", "scratch")
    buildah("add", container, make_files(scratch), "/")
    buildah("config", *configuration, container)
    buildah("commit", "--rm", container, name)
    shutil.rmtree(scratch)


def _debian_with_python(scratch):
    archive = scratch / "base.tar"
    options = f"--include={BASE_PACKAGES}", f"--keyring={debian.KEYRING}"
    with taking_long("making a Debian base image"):
        tools.mmdebstrap(*options, "bookworm", archive, debian.mirror(), scratch=scratch)
    return archive


def _busybox(scratch):
    (scratch / "bin").mkdir()
    busybox = shutil.copy(tools.node_packages() / "usr/bin/busybox", scratch / "bin")
    for applet in set(run(busybox, "--list").stdout.split()) - {"busybox"}:
        (scratch / "bin" / applet).symlink_to("busybox")
    return scratch
