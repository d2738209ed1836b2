"""Exports a policy as the folder that a robot's own controller loads."""

from collections.abc import Sequence
from pathlib import Path

import torch

from mpstrain.config.task_options import MODEL_COPY
from mpstrain.results import export
from mpstrain.results.deploy import holosoma, unitree
from mpstrain.results.deploy.adapter import Adapter, refusal, refuse_what_is_not_sensed
from mpstrain.results.deploy.tracking import clips_of
from mpstrain.results.evaluate import LoadedPolicy
from mpstrain.run import layout
from mpstrain.run.snapshot import Snapshot

# Each of these modules has the same public names.
CLIENTS = {"unitree": unitree, "holosoma": holosoma}
_CASES = 16


def export_for(name: str, snapshot: Snapshot, folder: Path, motors: Sequence[str] | None = None) -> None:
    """The model describes its robot, and the folder holds the robot's model, so that `sim2sim` needs nothing else."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        # It may hold the very policy that has been tried on the robot.
        raise refusal(f"{folder} exists and is not an empty folder. Delete it, or choose another --output.")
    client, run, facts = CLIENTS[name], snapshot.directory, export.describe(snapshot.header)
    refuse_what_is_not_sensed(facts, client.NAME)
    facts |= {"motors": client.motors_of(facts, motors)}
    clips = clips_of(run, facts)
    wiring = client.wiring(facts)
    adapter = Adapter(LoadedPolicy(snapshot.policy(), snapshot.header.spec), facts, wiring).eval()
    inputs = 0.3 * torch.randn(_CASES, 1, adapter.input_size, generator=torch.Generator().manual_seed(0))
    model = export.convert(adapter, inputs[0], wiring.names, client.metadata(facts) | {export.METADATA_KEY: facts})
    export.check(model, [(row, adapter(row)) for row in inputs], 2 * facts["action_scale"] / wiring.action_scale)
    files = client.files(facts, clips)
    if run and (robot := run / layout.INPUTS / MODEL_COPY).is_file():
        files[f"{layout.INPUTS}/{MODEL_COPY}"] = robot.read_bytes()
    # The model comes last, so that no controller can load a folder that is half written.
    export.write({folder / path: data for path, data in (files | {client.MODEL: model}).items()})
