"""Fills the templates in a way that lets no text of a user's change a manifest's shape.

A value never passes through YAML. Jinja leaves a numbered slot in its place, the text is parsed, and only then does the
value take the slot. Most runs give the same text, so the parse is cached as well.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jinja2
import yaml


@dataclass(frozen=True)
class _Slot:
    index: int


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!value", lambda _, node: _Slot(int(node.value)))


@jinja2.pass_context
def _as_slot(context: jinja2.runtime.Context, value: object) -> str:
    """Sets aside the value of a `{{ }}` expression, and returns the slot that stands for it in the text."""
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    context["_values"].append(value)
    return f"!value '{len(context['_values']) - 1}'"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mpstrain_operator.manifests"),
    undefined=jinja2.StrictUndefined,
    finalize=_as_slot,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


def render(template: str, **context: object) -> dict[str, Any]:
    """Returns the manifest that a template describes. A key whose value is None is left out."""
    values: list[object] = []
    text = _TEMPLATES.get_template(f"{template}.yaml.j2").render(_values=values, **context)
    manifest: dict[str, Any] = _filled(_parsed(text), values)
    return manifest


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> object:
    return yaml.load(text, _Loader)


def _filled(node: Any, values: list[object]) -> Any:
    if isinstance(node, _Slot):
        return values[node.index]
    if isinstance(node, list):
        return [_filled(item, values) for item in node]
    if isinstance(node, dict):
        pairs = ((_filled(key, values), _filled(value, values)) for key, value in node.items())
        return {key: value for key, value in pairs if value is not None}
    return node
