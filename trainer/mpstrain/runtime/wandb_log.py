"""Sends the metrics to Weights & Biases, under an ID that stays the same when the run is resumed."""

import logging
import os
from pathlib import Path

import wandb

from mpstrain.results.run_files import RunConfig

log = logging.getLogger(__name__)


class WandbLog:
    """Logs to W&B. If W&B is out of reach, only its curves are lost, and never the training."""

    def __init__(self, run_config: RunConfig, directory: Path) -> None:
        self._run = None
        try:
            self._run = wandb.init(
                id=run_config.run_id,
                resume="allow",
                project=os.environ.get("WANDB_PROJECT", "mpstrain"),
                name=os.environ.get("WANDB_NAME", directory.name),
                dir=directory,
                config={
                    "task": run_config.task,
                    "algorithm": run_config.algorithm,
                    "simulator": run_config.simulator,
                    **run_config.values,
                },
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            log.warning("W&B is not used: %s Check WANDB_API_KEY, or set WANDB_MODE=offline.", error)
        else:
            # W&B's own step cannot go back, and a resumed run repeats the iterations since its checkpoint.
            self._run.define_metric("*", step_metric="iteration")

    def add(self, iteration: int, scalars: dict[str, float]) -> None:
        if self._run:
            self._run.log(scalars | {"iteration": iteration})

    def finish(self) -> None:
        if self._run:
            self._run.finish()
