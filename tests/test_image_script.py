"""images/build.sh, with a stand-in builder that notes how it is called. `make test-platforms` has the real Docker."""

import shutil

import pytest

from mpstrain import __version__
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run

_NOTES_THE_SECRET = 'echo "$MPSTRAIN_PIP_SETTINGS" >"$0.secret"\n'


@pytest.fixture
def make_images(tmp_path):
    """Its PATH has no Python."""
    for program in ("dirname", "sed", "printenv", "realpath", "cat", "cksum"):
        (tmp_path / program).symlink_to(shutil.which(program))

    def make(builder, *settings, **variables):
        (tmp_path / builder).write_text(
            '#!/bin/sh\necho "$@"\ncase "$*" in *--file=-*) cat;; esac\n' + _NOTES_THE_SECRET
        )
        (tmp_path / builder).chmod(0o755)
        environment = {"PATH": str(tmp_path)} | variables
        return run(shutil.which("make"), "images", *settings, cwd=REPOSITORY, env=environment, check=False)

    return make


@pytest.mark.parametrize("builder", ["docker", "podman", "buildah"])
def test_the_images_are_for_amd64_unless_told_and_are_pushed_only_if_told(make_images, builder):
    plain = make_images(builder).stdout
    assert (plain.count("--platform=linux/amd64 "), "push" in plain) == (3, False)
    assert f"--tag=localhost/mpstrain-trainer:{__version__} " in plain
    both = make_images(builder, "PLATFORM=linux/amd64,linux/arm64", "PUSH=1", "REGISTRY=r.invalid/", "TAG=t").stdout
    assert both.count("--platform=linux/amd64,linux/arm64 ") == both.count("push ") == 3
    assert "=r.invalid/mpstrain-mps:t " in both


@pytest.mark.parametrize(("builder", "mount"), [("docker", "target=/run/PIP_CERT"), ("podman", ":/run/PIP_CERT:ro")])
def test_a_local_certificate_reaches_the_build(make_images, tmp_path, builder, mount):
    (tmp_path / "my cert.pem").touch()
    said = make_images(builder, PIP_CERT=str(tmp_path / "my cert.pem")).stdout
    assert mount in said
    assert "my cert.pem" in said
    assert "--build-arg=PIP_CERT=/run/PIP_CERT " in said


@pytest.mark.parametrize("builder", ["docker", "podman"])
@pytest.mark.parametrize("name", ["PIP_INDEX_URL", "TORCH_INDEX_URL", "PIP_FIND_LINKS"])
def test_an_address_is_a_secret_of_the_build_and_another_one_makes_new_layers(make_images, tmp_path, builder, name):
    said = make_images(builder, **{name: "https://me:hunter2@a.invalid/simple"}).stdout
    assert ("hunter2" in said, "--secret=id=pip," in said) == (False, True)
    assert " = https://me:hunter2@a.invalid/simple\n" in (tmp_path / f"{builder}.secret").read_text()
    assert make_images(builder, **{name: "https://me:other@a.invalid/simple"}).stdout == said
    assert make_images(builder, **{name: "https://me:hunter2@b.invalid/simple"}).stdout != said


@pytest.mark.parametrize(
    ("builder", "setting", "advice"),
    [
        ("other", "TAG=1", "Install docker, podman or buildah"),
        ("docker", "PIP_FIND_LINKS=/absent", "/absent, which does not exist"),
        ("docker", "PLATFORM=linux/amd64,linux/arm64", "Add PUSH=1"),
    ],
)
def test_what_cannot_work_is_refused_before_any_build(make_images, builder, setting, advice):
    done = make_images(builder, setting)
    assert (done.returncode, advice in done.stderr, "--tag" in done.stdout) == (2, True, False)
