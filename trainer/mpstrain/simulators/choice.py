"""Opens a simulator by name, and imports only that one."""

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.env import Context
from mpstrain.simulators.base import Scene, Simulator
from mpstrain.simulators.host import HostSimulator


def open_simulator(scene: Scene, context: Context) -> Simulator:
    if context.simulator == "mujoco":
        return HostSimulator(scene, context)
    try:
        from mpstrain.simulators.mjwarp import WarpSimulator
    except ModuleNotFoundError as error:
        raise InputError(
            Reason.INVALID_TASK,
            f"simulator mjwarp needs {error.name}, which is not installed. Install the mjwarp extra.",
        ) from None
    return WarpSimulator(scene, context)
