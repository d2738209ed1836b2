"""Writes the references for the commands, the Python interface and the chart's values, from their own source."""

import ast
import importlib
import inspect
import itertools
import json

import typer
import yaml

from kubectl_mpstrain.main import app as plugin
from mpstrain.cli.main import app as trainer
from tests.testbed.cache import REPOSITORY


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def commands_page():
    def sections(command, name, parent=None):
        context = typer.Context(command, parent, name, terminal_width=110)
        if not hasattr(command, "commands"):
            yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
        for child_name, child in getattr(command, "commands", {}).items():
            if not child.hidden:
                yield from sections(child, child_name, context)

    apps = {"mpstrain": trainer, "kubectl mpstrain": plugin}
    found = [section for name, app in apps.items() for section in sections(typer.main.get_command(app), name)]
    about = "This is what each command prints for `--help`. [The trainer](trainer.md) gives the exit codes."
    return "\n\n".join(["# Commands", about, *found]) + "\n"


def python_page():
    sections = ["# The Python interface", "These names are public, and all others may change in any release."]
    for module in map(importlib.import_module, ("mpstrain", "mpstrain.robots", "mpstrain.env")):
        sections += [f"## {module.__name__}", inspect.getdoc(module).split("\n\n")[0]]
        public = {name: getattr(module, name) for name in module.__all__}
        values = {name: type(value).__name__ for name, value in public.items() if not inspect.isroutine(value)}
        values = {name: kind for name, kind in values.items() if not inspect.isclass(public[name])}
        if values:
            sections.append(table(("Built in", "Is a"), [(f"`{name}`", f"`{kind}`") for name, kind in values.items()]))
        for name in (name for name in public if name not in values):
            sections += [f"### {name}", "```python\n{}\n```".format("\n".join(_outline(public[name])))]
            sections[-1] = sections[-1].replace(f" {public[name].__name__}(", f" {name}(", 1)
    return "\n\n".join(sections) + "\n"


def _outline(thing):
    """Yields the source of a class or a function, without the code and the private parts."""
    lines = inspect.getsource(thing).splitlines()
    (node,) = ast.parse("\n".join(lines)).body

    def head(node):
        first = min(part.lineno for part in (node, *node.decorator_list))
        last = node.body[0].end_lineno if ast.get_docstring(node) else node.body[0].lineno - 1
        return [line for line in lines[first - 1 : last] if not line.lstrip().startswith("# ")]

    def comment(node):
        return [f"    # {line}" for line in _comment_above(lines, node.lineno - 1)]

    yield from head(node)
    if not inspect.isclass(thing):
        return
    seen = set()
    for member in node.body:
        if isinstance(member, ast.AnnAssign | ast.Assign):
            if not lines[member.lineno - 1].lstrip().startswith("_") or "KW_ONLY" in lines[member.lineno - 1]:
                yield from (*comment(member), *lines[member.lineno - 1 : member.end_lineno])
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
            for line in (line for line in member.body if isinstance(line, ast.Assign)):
                stored = (part.attr for part in ast.walk(line.targets[0]) if isinstance(part, ast.Attribute))
                if names := [name for name in stored if not name.startswith("_") and name not in seen]:
                    seen.update(names)
                    yield from (*comment(line), f"    {', '.join(names)}")
        elif isinstance(member, ast.FunctionDef) and (member.name == "__getitem__" or member.name[0] != "_"):
            yield from ("", *head(member))
    for base in thing.__bases__:
        if base.__module__.startswith("mpstrain.robots"):
            yield f"    # It also has the `name`, `function` and `parameters` of every {base.__name__.lower()}."


def chart_page():
    text = (REPOSITORY / "charts/mpstrain/values.yaml").read_text()
    lines = text.splitlines()

    def rows(node, values, prefix):
        for key, child in node.value:
            name, meaning = prefix + key.value, " ".join(_comment_above(lines, key.start_mark.line))
            is_group = isinstance(child, yaml.MappingNode) and not child.flow_style and "esources" not in key.value
            assert meaning or is_group, f"write a comment above {name} in values.yaml"
            if meaning:
                yield f"`{name}`", "" if is_group else f"`{json.dumps(values[key.value])}`", meaning
            if is_group:
                yield from rows(child, values[key.value], f"{name}.")

    listed = table(("Value", "Default", "Meaning"), rows(yaml.compose(text), yaml.safe_load(text), ""))
    return f"# The chart's values\n\n[The guide](production.md) says which of them a cluster needs.\n\n{listed}\n"


def _comment_above(lines, number):
    above = itertools.takewhile(lambda line: line.startswith("#"), map(str.strip, reversed(lines[:number])))
    return [line.removeprefix("#").strip() for line in above][::-1]
