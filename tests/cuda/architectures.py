"""Starts a robot's default run on the simulated GPU as each kind of card, with Inductor and Warp really compiling.

The arguments pick architectures, such as `75`, and tasks. The kernels are built but not executed.
"""

import json
import sys

from tests.mps.machine import kernel_caches, workstation
from tests.programs import summary
from tests.testbed.drivers import simulated_driver

ARCHITECTURES = (75, 80, 89, 90, 120)
# This is the most that a block may have on sm_75. Later cards allow more.
SHARED_BYTES = 64 * 1024
SHORT_RUN = {
    "algo.algo_params.use_compile": "true",
    "algo.learning_starts": 2,
    "algo.max_iterations": 10,
    "algo.replay_buffer_n": 16,
    "training.no_play": "true",
    "training.export_onnx": "false",
}


def compile_for(architecture, task):
    """Returns a line that says what was built, and raises AssertionError if that is not what the card needs."""
    with workstation(simulated_driver()) as machine:
        caches, run = kernel_caches(machine.home), machine.home / "run"
        card = {"SIMULATED_ARCHITECTURE": architecture, "SIMULATED_COMPILER": "nvrtc"}
        keys = (f"{key}={value}" for key, value in (SHORT_RUN | {"training.log_dir": run}).items())
        machine.run_torch("null").mpstrain("train", f"--task={task}", "--algo=fastsac", *keys, env=caches | card)
        execution = summary(run)["runtime_manifest"]["execution"]
        triton = [json.loads(f.with_suffix(".json").read_text()) for f in caches["TRITON_CACHE_DIR"].rglob("*.cubin")]
        warp = [file.name for file in caches["WARP_CACHE_PATH"].rglob("*.cubin")]

    assert all(part["compiled"] and part["cuda_graph"] for part in (execution, *execution["collector"].values()))
    assert {kernel["target"]["arch"] for kernel in triton} == {architecture}
    assert warp and all(f".sm{architecture}" in name for name in warp), warp
    shared = max(kernel["shared"] for kernel in triton)
    assert shared <= SHARED_BYTES, shared
    assert execution["precision"] == ("bfloat16" if architecture >= 80 else "float32")
    return (
        f"{len(triton)} kernels of Triton's, with at most {shared} bytes of shared memory, "
        f"and {len(warp)} modules of Warp's. The update is in {execution['precision']}."
    )


def main(words):
    architectures = [int(word) for word in words if word.isdigit()] or ARCHITECTURES
    if unknown := set(architectures) - set(ARCHITECTURES):
        sys.exit(f"unknown architecture {unknown.pop()}. Choose among {', '.join(map(str, ARCHITECTURES))}.")
    for task in [word for word in words if not word.isdigit()] or ["g1_walk_flat"]:
        for architecture in architectures:
            print(f"{task} on sm_{architecture}: {compile_for(architecture, task)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
