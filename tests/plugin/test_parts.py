import io
import tarfile
from pathlib import Path

import pytest

from kubectl_mpstrain import code, fetch, remote, variants
from mpstrain.api.errors import InputError
from mpstrain.config.members import parse_sweeps
from tests.operator.world import resource


def expand(*sweeps, **settings):
    return variants.expand(resource(overrides={"algo": {"tau": 0.5}}), settings, parse_sweeps(sweeps))


def test_a_sweep_is_every_combination_under_one_label():
    runs = expand(
        "algo.seed=1,2",
        "algo.algo_params.actor_layers=[8,8],[4]",
        **{"iterations": "1e3", "algo.tau": "0.1", "pod.image": "own"},
    )
    assert [(run["spec"]["seed"], run["spec"]["overrides"]["algo.algo_params.actor_layers"]) for run in runs] == [
        (1, "[8,8]"),
        (1, "[4]"),
        (2, "[8,8]"),
        (2, "[4]"),
    ]
    assert {(r["spec"]["iterations"], r["spec"]["overrides"]["algo.tau"], r["spec"]["pod"]["image"]) for r in runs} == {
        (1000, "0.1", "own")
    }
    assert len({run["metadata"]["name"] for run in runs}) == 4
    assert len({run["metadata"]["labels"]["mpstrain.dev/sweep"] for run in runs}) == 1
    assert "uid" not in runs[0]["metadata"]


@pytest.mark.parametrize(
    ("sweep", "said"),
    [
        ("algo.gama=0.9,0.99", "Did you mean algo.gamma"),
        ("algo.gamma=0.9,2", "cannot be 2"),
        ("seed=1,1", "repeated"),
        ("env.g=1,2", "no keys"),
    ],
)
def test_one_bad_combination_stops_them_all(sweep, said):
    with pytest.raises(InputError, match=said):
        expand(sweep)


def test_code_leaves_out_what_is_ignored_and_its_hash_follows_its_contents(tmp_path):
    files = {
        ".git/HEAD": "",
        ".gitignore": "*.log\r\n",
        "robot/.gitignore": "\ufeffdata/\n!keep.log\n",
        "robot/.env": "SECRET=1",
    }
    files |= {
        f"robot/{name}": ""
        for name in (
            "__init__.py",
            "mesh é.stl",
            "a.log",
            "keep.log",
            "data/big",
            "env/pyvenv.cfg",
            "old/run_config.json",
        )
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "robot/loop").symlink_to(".")
    shipped = code.shipped(tmp_path / "robot").files
    assert list(shipped) == [f"robot/{name}" for name in ("__init__.py", "keep.log", "mesh é.stl")]
    first = code.pack(shipped, io.BytesIO())
    (tmp_path / "robot/keep.log").touch()
    assert code.pack(shipped, io.BytesIO()) == first
    (tmp_path / "robot/keep.log").write_text("changed")
    assert code.pack(shipped, io.BytesIO()) != first


def test_hidden_files_and_links_to_elsewhere_stay_home_unless_they_are_named(tmp_path):
    project, hidden = tmp_path / "project", [".aws", ".env.local", ".envrc", ".netrc", "src/.token"]
    for name in ("home/key", "home/meshes/a.stl", "home/meshes/.secret", "project/task.py", "project/.aws/credentials"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (project / "src").mkdir()
    for name in hidden[1:]:
        (project / name).touch()
    (project / ".gitignore").write_text("!.envrc\n")
    links = {"key": "../home/key", "meshes": "../home/meshes", "settings": ".aws/credentials", "alias.py": "task.py"}
    for name, target in links.items():
        (project / name).symlink_to(target)
    files, kept_home = code.shipped(project)
    assert (list(files), kept_home) == (["alias.py", "task.py"], sorted([*hidden, "key", "meshes", "settings"]))
    files, kept_home = code.shipped(project, [Path(".netrc"), Path("./meshes/")])
    assert list(files) == [".netrc", "alias.py", "meshes/a.stl", "task.py"]
    assert {".netrc", "meshes", "meshes/.secret"} & {*kept_home} == {"meshes/.secret"}
    for name in ("absent", "../home/key"):
        with pytest.raises(InputError, match="--include names"):
            code.shipped(project, [Path(name)])


def test_a_long_listing_counts_the_files_of_each_folder():
    assert code.listing(["a.py", "b/c.stl"]) == "a.py, b/c.stl"
    names = ["robot/task.py", *(f"robot/meshes/{index}.stl" for index in range(40))]
    assert code.listing(names) == "robot/task.py, robot/meshes/ (40)"


def test_fetch_writes_plain_files_below_its_folder_and_knows_when_it_was_cut_short(tmp_path):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("../outside", f"{tmp_path}/absolute", "link/through", "good/file", remote.END_MARK):
            archive.addfile(tarfile.TarInfo(name))
    assert fetch.unpack(io.BytesIO(stream.getvalue()), tmp_path / "whole")
    assert {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*") if not p.is_dir()} == {
        "whole/link/through",
        "whole/good/file",
    }
    assert not fetch.unpack(io.BytesIO(stream.getvalue()[:1500]), tmp_path / "cut")


def test_a_second_fetch_keeps_what_only_the_first_copy_holds(tmp_path):
    copy = {"copy/events": "old", "copy/play.mp4": "mine", "copy/run_summary.json": "of an earlier attempt"}
    for name, text in (copy | {"scratch/new/events": "new"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    fetch.replace(tmp_path / "copy", tmp_path / "scratch/new")
    assert {path.name: path.read_text() for path in (tmp_path / "copy").iterdir()} == {
        "events": "new",
        "play.mp4": "mine",
    }


def test_a_second_fetch_does_not_carry_an_export_over_to_a_newer_policy(tmp_path):
    for name, iteration in (("copy", 1), ("scratch/new", 2)):
        (tmp_path / name / f"checkpoints/iteration-00000000{iteration}").mkdir(parents=True)
        (tmp_path / name / "run_config.json").touch()
    (tmp_path / "copy/policy.json").write_text('{"policy_sha256": "", "examples": [], "iteration": 1}')
    fetch.replace(tmp_path / "copy", tmp_path / "scratch/new")
    assert [path.name for path in tmp_path.glob("copy/policy*")] == ["policy.iteration-1.json"]
