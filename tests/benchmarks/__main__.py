"""Runs the benchmarks that are named, or all, on an otherwise idle machine. Figures go to runs/bench/."""

import json
import sys
from pathlib import Path

from tests.benchmarks import against_sb3, learner_counts, limits, memory, null_gpu, operator_load

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        against_sb3.sac_updates,
        against_sb3.time_to_learn,
        learner_counts.learner_counts,
        limits.fastsac_update,
        limits.walk_steps,
        limits.overlap,
        limits.replay_tick,
        memory.footprint,
        memory.checkpoint,
        null_gpu.null_gpu_default,
        null_gpu.null_gpu_walking,
        null_gpu.null_gpu_tracking,
        null_gpu.member_cost,
        null_gpu.slow_disk,
        operator_load.burst,
        operator_load.scale,
    )
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"unknown benchmark {unknown.pop()}. Choose among {', '.join(BENCHMARKS)}.")
Path("runs/bench").mkdir(parents=True, exist_ok=True)
for name in sys.argv[1:] or BENCHMARKS:
    figures = json.dumps(BENCHMARKS[name]())
    Path(f"runs/bench/{name}.json").write_text(figures)
    print(name, json.loads(figures, parse_float=lambda text: float(f"{float(text):.4g}")), flush=True)
