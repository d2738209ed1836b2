import json

import pytest
import yaml

from mpstrain.api import documents
from mpstrain.api.documents import read_run_or_keys
from mpstrain.api.errors import InputError
from mpstrain.cli.train import _with_file, from_resource
from mpstrain.config.request import Request

CLEAN = """\
apiVersion: mpstrain.dev/v1alpha1
kind: CudaMpsTraining
metadata:
  name: run
spec:
  task: pendulum
  processSharing: mps
  iterations: 1000
  overrides:
    algo.algo_params.learning_rate: 0.0003
    algo.use_symmetry: true
    training.threads: null
"""
DOCUMENT = yaml.safe_load(CLEAN)
OTHER = "apiVersion: v1\nkind: Namespace\nmetadata: {name: x}\n"
READ_BACK = DOCUMENT | {"status": {"phase": "Running"}, "metadata": {"name": "run", "uid": "1", "managedFields": [{}]}}
SAVED_AS = {
    "bom": b"\xef\xbb\xbf" + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "comments": ("# é\n" + CLEAN.replace("\n", "  # why\n")).encode(),
    "tabs after values": CLEAN.replace("\n", "\t# why\n").replace("task: ", "task:\t").encode(),
    "several documents": f"---\n{OTHER}---\n\n---\n{CLEAN}...\n".encode(),
    "json with tabs": json.dumps(DOCUMENT, indent="\t").encode(),
    "json stream": (json.dumps(yaml.safe_load(OTHER)) + "\n" + json.dumps(DOCUMENT)).encode(),
    "flow yaml": yaml.safe_dump(DOCUMENT, default_flow_style=True).encode(),
    "kubectl get": yaml.safe_dump({"kind": "List", "items": [READ_BACK]}).encode(),
    "as people write values": CLEAN.replace("1000", "1_000")
    .replace("0.0003", "3e-4")
    .replace("true", "True")
    .replace(": mps\n", ": MPS\n")
    .replace("null", '"null"')
    .encode(),
    "nested overrides": CLEAN.replace("algo.use_symmetry: true", "algo: {use_symmetry: y}").encode(),
    "anchors": CLEAN.replace("  task: pendulum\n", "  <<: {task: &t pendulum}\n").encode(),
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))


def read(tmp_path, data):
    (tmp_path / "run.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return from_resource(read_run_or_keys(str(tmp_path / "run.yaml")).spec, Request("")).check()


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_means_the_same(tmp_path, form):
    assert read(tmp_path, SAVED_AS[form]) == read(tmp_path, CLEAN)


REFUSED = {
    "holds no resource": "",
    "holds Namespace": OTHER,
    "holds 2 runs": f"{CLEAN}---\n{CLEAN}",
    "sets 'task' twice": CLEAN + "  task: g1_walk_flat\n",
    "sets 'kind' twice": '{"kind": "CudaMpsTraining", "kind": "x"}',
    "algo.use_symmetry is set twice": CLEAN + "    algo: {use_symmetry: false}\n",
    "not valid YAML at line 6": CLEAN.replace("  task", "\ttask"),
    "a no-break space": CLEAN.replace("kind: ", "kind:\xa0"),
    "lower-case letters": CLEAN.replace("name: run", "name: My Run"),
    "not UTF-8 at line 1": b"# caf\xe9\n" + CLEAN.encode(),
    "control character": b"\x00\x01",
    "Did you mean spec.iterations": CLEAN.replace("iterations", "iteratons"),
    "Use spec.seed": CLEAN + "    algo.seed: 2\n",
    "set processSharing: none": CLEAN.replace("pendulum", "gym:Hopper-v5"),
    "what its aliases repeat": BOMB,
    "limit of 50,000 values": "a: &a [*a]",
    "nests deeper": "a: " + "[" * 5000,
    "deeper than the limit": '{"a":' * 100_000,
    "larger than the limit": "#" * (documents.MAX_BYTES + 1),
    "could not determine a constructor": "a: !!python/object/apply:os.getcwd []",
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_file_that_cannot_be_used_names_the_cause(tmp_path, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path, REFUSED[said])


KEYS = "task: pendulum\nalgorithm: fastsac\nalgo.seed: 3\nalgo.algo_params.learning_rate: 0.0003\n"
KEYS_SAVED_AS = {
    "clean": KEYS.encode(),
    "by notepad": KEYS.replace("\n", "\r\n").encode("utf-16"),
    "with a mark and comments": (
        "\ufeff---\n# mine\n" + KEYS.replace("0.0003", "3e-4\t# why") + "env:\n---\n"
    ).encode(),
    "nested": b"task: pendulum\nalgorithm: fastsac\nalgo:\n  seed: 3\n  algo_params: {learning_rate: 3e-4}\n",
    "with a resource's names": KEYS.replace("algorithm", "algo").replace("algo.seed", "seed").encode(),
    "json": json.dumps(yaml.safe_load(KEYS), indent="\t").encode(),
}


@pytest.mark.parametrize("saving", KEYS_SAVED_AS)
def test_a_mapping_of_keys_means_what_the_same_flags_do_and_flags_go_over_it(tmp_path, saving):
    (file := tmp_path / "keys.yaml").write_bytes(KEYS_SAVED_AS[saving])
    keys = {"algo.seed": 3, "algo.algo_params.learning_rate": 0.0003}
    assert _with_file(Request(""), str(file)) == (Request("pendulum", "fastsac", None, keys), None)
    assert _with_file(Request("a:b", overrides={"algo.seed": 4}), str(file))[0] == Request(
        "a:b", "fastsac", None, keys | {"algo.seed": 4}
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("algo.seed=2\n", "or else one mapping of keys"),
        ("spec: {task: pendulum}\n", "one with no kind"),
        ("seed: 1\nalgo.seed: 2\n", "are the same key"),
        ("algo: {seed: 1}\nalgo.seed: 2\n", "set twice"),
    ],
)
def test_a_file_that_is_neither_keys_nor_a_resource_is_refused(tmp_path, text, said):
    (tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(InputError, match=said):
        _with_file(Request(""), str(tmp_path / "keys.yaml"))
