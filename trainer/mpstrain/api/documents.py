"""Reads a resource or a mapping of keys as kubectl would, however an editor or another tool has saved the file."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from mpstrain.api.errors import InputError, Reason
from mpstrain.api.spec import KIND, CudaMpsTraining, parse_resource

MAX_BYTES = 2**20
MAX_NESTING = 32
# The values are counted with every alias expanded.
MAX_VALUES = 50_000
_FIELDS_OF_A_RESOURCE = {"apiVersion", "kind", "metadata", "spec"}
_NOT_SPACES = {"\xa0": "a no-break space", "\n\t": "a line indented with a tab"}


class _Loader(yaml.SafeLoader):
    """Loads YAML 1.1 as kubectl does, which differs from PyYAML in what it takes for text, a number or a boolean."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._count = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, alias = self._count, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ValueError(f"nests deeper than the limit of {MAX_NESTING} levels")
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias to a node that is still open has no size yet, and would expand without end.
        self._count += self._sizes.get(id(node), MAX_VALUES) if alias else 1
        if self._count > MAX_VALUES:
            raise ValueError(f"holds more than the limit of {MAX_VALUES:,} values, counting what its aliases repeat")
        if not alias:
            self._sizes[id(node)] = self._count - before
            if isinstance(node, yaml.MappingNode):
                _refuse_twins([(key.value, None) for key, _ in node.value if key.tag != "tag:yaml.org,2002:merge"])
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        return {key if isinstance(key, str) else json.dumps(key): value for key, value in mapping.items()}


_PLAIN = ("timestamp", "value", "int", "float", "bool")
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(_PLAIN)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern, _first in (
    ("bool", r"[yYnN]|[Yy]es|YES|[Nn]o|NO|[Tt]rue|TRUE|[Ff]alse|FALSE|[Oo]n|ON|[Oo]ff|OFF", "yYnNtTfFoO"),
    ("int", r"[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|0o?[0-7_]*|[1-9][0-9_]*)", "-+0123456789"),
    ("float", r"[-+]?(\.[0-9][0-9_]*|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]{1,2})?", "-+.0123456789"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"^({_pattern})$"), list(_first))
_Loader.bool_values = yaml.SafeLoader.bool_values | {"y": True, "n": False}


def read_run_or_keys(source: str) -> CudaMpsTraining | dict[str, Any]:
    found = [item for item in _read(source) if item is not None]
    if len(found) == 1 and isinstance(found[0], dict) and not found[0].keys() & _FIELDS_OF_A_RESOURCE:
        return found[0]
    return parse_resource(_the_run(source, found, ", or else one mapping of keys such as `algo.seed: 2`"))


def read_document(source: str) -> dict[str, Any]:
    """Returns the one run in a file, or on standard input for `-`. Resources of other kinds are skipped."""
    return _the_run(source, _read(source))


def _read(source: str) -> list[object]:
    try:
        with sys.stdin.buffer if source == "-" else Path(source).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_BYTES:,} bytes")
        return [item for document in _documents(_decode(data)) for item in _items(document)]
    except OSError as error:
        raise _refusal(source, f"cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        odd = [name for letter, name in _NOT_SPACES.items() if letter in _decode(data)]
        hint = f". It holds {odd[0]}, where YAML wants plain spaces" if odd else ""
        raise _refusal(source, f"is not valid YAML{place}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise _refusal(source, "holds a control character, so it is not YAML text") from None
    except ValueError as error:
        raise _refusal(source, str(error)) from None


def _the_run(source: str, found: list[object], other_way: str = "") -> dict[str, Any]:
    runs = [item for item in found if isinstance(item, dict) and item.get("kind") == KIND]
    if len(runs) > 1:
        raise _refusal(source, f"holds {len(runs)} runs, and this command takes one. Give each a file of its own")
    if not runs:
        kinds = [str(item.get("kind", "one with no kind")) for item in found if isinstance(item, dict)]
        seen = f"holds {', '.join(kinds):.200}" if kinds else "holds no resource"
        raise _refusal(source, f"{seen}. It needs one with `kind: {KIND}`, as in docs/examples/{other_way}")
    return runs[0]


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 at line {line}. Save it as UTF-8") from None
    # Files that were concatenated keep a byte order mark each, and PyYAML skips only the first.
    return re.sub("(?m)^\ufeff+", "", text)


def _documents(text: str) -> list[Any]:
    # JSON is nearly YAML, but may be indented with tabs, and objects may follow each other.
    decoder, rest, documents = json.JSONDecoder(object_pairs_hook=_refuse_twins), text.strip(), []
    try:
        while rest.startswith("{"):
            document, end = decoder.raw_decode(rest)
            documents.append(document)
            rest = rest[end:].lstrip()
    except json.JSONDecodeError:
        pass
    except RecursionError:
        raise ValueError(f"nests deeper than the limit of {MAX_NESTING} levels") from None
    # PyYAML alone refuses a tab after a value or before a comment.
    return list(yaml.load_all(_without_stray_tabs(text), _Loader)) if rest else documents


def _without_stray_tabs(text: str) -> str:
    while True:
        try:
            for _ in yaml.scan(text) if "\t" in text else ():
                pass
            return text
        except yaml.MarkedYAMLError as error:
            at = error.problem_mark.index if error.problem_mark else len(text)
            start = text.rfind("\n", 0, at) + 1
            indents = not text[start:at].strip() and text[at:].partition("\n")[0].strip()[:1] not in ("", "#")
            if text[at : at + 1] != "\t" or indents or text.count("\t") > 1000:
                return text
            text = f"{text[:at]} {text[at + 1 :]}"


def _items(document: object) -> Iterator[object]:
    if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
        yield from document["items"] if isinstance(document.get("items"), list) else ()
    else:
        yield document


def _refuse_twins(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if str(key) in mapping:
            raise ValueError(f"sets {key!r:.80} twice. Keep one")
        mapping[str(key)] = value
    return mapping


def _refusal(source: str, complaint: str) -> InputError:
    return InputError(Reason.INVALID_SPEC, f"{'standard input' if source == '-' else source} {complaint}.")
