"""Runs the stages that are named, or all, and writes each one's JSON to runs/gpu-check/ as it ends."""

import json
import platform
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests.gpu import offline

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
_NEEDED_FOR_THE_G1 = {"warp": "warp-lang", "mujoco_warp": "mujoco-warp"} | {
    name: name for name in ("mujoco", "onnx", "onnxruntime", "onnxscript")
}
OUTPUT = Path("runs/gpu-check")


def main(words):
    """With `--quick`, each stage is so small that it shows only that it runs."""
    quick, names = "--quick" in words, [word for word in words if word != "--quick"]
    offline.unpack()
    # Whoever pays for the GPU should hear of a missing wheel now, and not after the other stages.
    has_g1 = not names or any(name.startswith("g1-") or name == "members" for name in names)
    needed = _NEEDED | (_NEEDED_FOR_THE_G1 if has_g1 else {})
    if missing := [wheel for module, wheel in needed.items() if not find_spec(module)]:
        return (
            f"gpu-check: first run `{sys.executable} -m pip install {' '.join(missing)}`. With no network, bring "
            f"{offline.PIECES}/ from `make gpu-pack FOR_PYTHON={sys.version_info.major}.{sys.version_info.minor}`."
        )
    from mpstrain.api.errors import MpstrainError
    from mpstrain.host import resources
    from mpstrain.mps.supervisor import choose_gpu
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
        verdict = "passed" if all(stage.checks.values()) else "failed"
        result = {"stage": name, "result": verdict, "gpu": str(gpu), "seconds": round(time.monotonic() - started)}
        result |= {"python": platform.python_version(), "torch": version("torch"), "cores": resources.cpu_count()}
        (OUTPUT / f"{name}.json").write_text(json.dumps(result | stage.record(), indent=1))
        misses = (f"\n  not so: {check}" for check, holds in stage.checks.items() if not holds)
        print(f"{name}: {verdict}", *misses, flush=True)
        failed += [name] * (verdict == "failed")
    return f"gpu-check: {', '.join(failed)} failed. See {OUTPUT}/." if failed else 0


sys.exit(main(sys.argv[1:]))
