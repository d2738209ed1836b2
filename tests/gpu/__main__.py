"""Runs the stages that are named, or all, and writes each one's JSON to runs/gpu-check/ as it ends."""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

_NEEDED = {"pynvml": "nvidia-ml-py", "yaml": "pyyaml"} | {
    name: name
    for name in (
        "torch",
        "numpy",
        "platformdirs",
        "psutil",
        "pydantic",
        "rich",
        "safetensors",
        "tensorboard",
        "typer",
        "xxhash",
    )
}
OUTPUT = Path("runs/gpu-check")


def main(words):
    """With `--quick`, each stage is so small that it shows only that it runs."""
    quick, names = "--quick" in words, [word for word in words if word != "--quick"]
    if missing := [wheel for module, wheel in _NEEDED.items() if not find_spec(module)]:
        return f"gpu-check: first run `{sys.executable} -m pip install {' '.join(missing)}`."
    from mpstrain.contract.report.errors import MpstrainError
    from mpstrain.mps.serving import choose_gpu
    from tests.gpu.stage import Stage
    from tests.gpu.stages import STAGES

    if unknown := set(names) - STAGES.keys():
        return f"gpu-check: there is no stage {unknown.pop()}. Choose among {', '.join(STAGES)}."
    try:
        gpu = choose_gpu(None)
    except MpstrainError as error:
        return f"gpu-check: there is no GPU to check. {error}"
    failed = []
    for name in names or STAGES:
        stage, started = Stage(OUTPUT / name, quick=quick), time.monotonic()
        STAGES[name](stage)
        verdict = "skipped" if stage.skipped else "passed" if all(stage.checks.values()) else "failed"
        result = {"stage": name, "result": verdict, "gpu": str(gpu), "seconds": round(time.monotonic() - started)}
        (OUTPUT / f"{name}.json").write_text(json.dumps(result | stage.record(), indent=1))
        print(
            f"{name}: {verdict}",
            stage.skipped or "",
            *(f"\n  not so: {c}" for c, holds in stage.checks.items() if not holds),
        )
        failed += [name] * (verdict == "failed")
    return f"gpu-check: {', '.join(failed)} failed. See {OUTPUT}/." if failed else 0


sys.exit(main(sys.argv[1:]))
