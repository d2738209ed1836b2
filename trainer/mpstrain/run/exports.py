"""Keeps an export from standing for a policy that is newer than it."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpstrain.run import layout


def description_of(model: Path) -> Mapping[str, Any] | None:
    """Returns the description beside a model's file, if there is one that we wrote."""
    with contextlib.suppress(OSError, ValueError):
        found = json.loads(model.with_suffix(".json").read_bytes())
        if isinstance(found, dict) and {"policy_sha256", "examples", "iteration"} <= found.keys():
            return found
    return None


def set_aside(directory: Path, names: tuple[str, ...] = (layout.ONNX, layout.BEST_ONNX)) -> None:
    """Renames the exports by their iteration, as in policy.iteration-500.onnx. Call it before a policy changes."""
    for model in (directory / name for name in names):
        if (described := description_of(model)) and isinstance(described["iteration"], int):
            for file in filter(Path.exists, (model, model.with_suffix(".json"))):
                file.replace(file.with_stem(f"{file.stem}.iteration-{described['iteration']}"))
