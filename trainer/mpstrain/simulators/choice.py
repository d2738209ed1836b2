"""Opens the simulator that a run has chosen for a built-in robot, and imports only that one."""

import pkgutil

from mpstrain.contract.config.registry import SIMULATORS, find_simulator, one_of
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.env import Context
from mpstrain.simulators.base import Scene, Simulator


def open_simulator(scene: Scene, context: Context) -> Simulator:
    entry = find_simulator(context.simulator)
    if entry.implementation is None:
        able = {name: other for name, other in SIMULATORS.items() if other.implementation}
        raise InputError(
            Reason.INVALID_TASK, f"the built-in robots cannot run on simulator {entry.name}. Use --sim {one_of(able)}."
        )
    try:
        implementation = pkgutil.resolve_name(entry.implementation)
    except ModuleNotFoundError as error:
        raise InputError(
            Reason.INVALID_TASK,
            f"simulator {entry.name} needs {error.name}, which is not installed. Install the {entry.name} extra.",
        ) from None
    simulator: Simulator = implementation(scene, context)
    return simulator
