import json

import pytest
import yaml

from mpstrain.api import documents
from mpstrain.api.documents import read_run
from mpstrain.api.errors import InputError
from mpstrain.cli.train import from_resource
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
    return from_resource(read_run(str(tmp_path / "run.yaml")).spec, Request("")).check()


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
