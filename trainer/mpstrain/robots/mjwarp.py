"""Runs MuJoCo Warp. To torch, its physics is one operator, so that a task's whole step can be compiled around it."""

import itertools
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from mpstrain.cuda.graphs import between_graphs, no_garbage_collection
from mpstrain.env import Context
from mpstrain.robots.simulator import Scene, Simulator, State

# Each of these means that contacts or constraints were left out. The other flags are about the solver.
_LOST_CONTACTS = int(
    mjw.OverflowType.BROADPHASE
    | mjw.OverflowType.NARROWPHASE
    | mjw.OverflowType.CCD
    | mjw.OverflowType.CONTACT_MATCH
    | mjw.OverflowType.NEFC
    | mjw.OverflowType.NJMAX_NNZ
)

# An operator takes only tensors and numbers, so it finds its simulator by a number. The numbers are the same in each
# process, as compiled caches need.
_simulators: weakref.WeakValueDictionary[int, "WarpSimulator"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@torch.library.custom_op("mpstrain::simulate", mutates_args=())
def _simulate(simulator: int, integrated: Tensor, ctrl: Tensor | None, force: Tensor | None) -> list[Tensor]:
    """Runs the physics. It copies inputs and results, since a compiler may move or reuse any tensor it can see."""
    return _simulators[simulator].simulate(integrated, ctrl, force)


@_simulate.register_fake
def _shapes(simulator: int, integrated: Tensor, ctrl: Tensor | None, force: Tensor | None) -> list[Tensor]:
    return [integrated.new_empty(shape, dtype=dtype) for shape, dtype in _simulators[simulator].result_types]


class WarpSimulator(Simulator):
    def __init__(self, scene: Scene, context: Context) -> None:
        model, variations, worlds = scene.model, scene.variations, context.num_envs
        self._substeps, self._current_poses = scene.substeps, scene.current_poses
        varies_inertia = variations.keys() & {"body_mass", "body_inertia", "body_ipos", "dof_armature"}
        derived = ("body_subtreemass", "body_invweight0", "dof_invweight0") if varies_inertia else ()
        self._model = mjw.put_model(model, dict.fromkeys((*variations, *derived), worlds))
        # The warning would be printed from the kernel, for each world and step. Overflows are counted instead.
        self._model.opt.warn_overflow = False
        self._data = mjw.make_data(model, worlds, nconmax=scene.max_contacts, njmax=scene.max_constraints)
        for name, values in variations.items():
            wp.to_torch(getattr(self._model, name)).copy_(torch.from_numpy(values))
        if derived:
            mjw.set_const(self._model, self._data)

        self._ctrl, self._overflow_flags = self._field("ctrl"), self._field("overflow")
        self._force = self._field("xfrc_applied")[:, model.jnt_bodyid[0], :3]
        self._integrated_fields = [self._field(name) for name in ("qpos", "qvel", "qacc_warmstart")]
        self._widths = [field.shape[1] for field in self._integrated_fields]
        self._results = [self._overflow_flags, *(self._field(name) for name in State._fields[2:])]
        # This holds all that decides a world's next step, side by side. Warp's own arrays are scratch between the
        # calls.
        self._integrated = torch.cat(self._integrated_fields, dim=1)
        self.result_types = [(tuple(tensor.shape), tensor.dtype) for tensor in (self._integrated, *self._results)]
        self.overflows: Tensor = torch.zeros((), dtype=torch.int64, device=context.device)

        # A step allocates, which a graph can do only from a memory pool. Some virtual GPUs have none. Warp's own
        # stream is then kept in order with torch's default one by CUDA itself.
        self.capturable = context.device.type == "cuda" and wp.is_mempool_enabled(wp.get_device())
        self._advance = _WarpGraph(self._physics) if self.capturable else self._physics
        self._refresh = _WarpGraph(self._kinematics) if self.capturable else self._kinematics
        self._number = next(_numbers)
        _simulators[self._number] = self

    def step(self, ctrl: Tensor, kick: Tensor | None = None, force: Tensor | None = None) -> State:
        if kick is not None:
            self._integrated[:, self._widths[0] : self._widths[0] + self._widths[1]] += kick
        integrated, flags, *rest = _simulate(self._number, self._integrated, ctrl, force)
        self._integrated.copy_(integrated)
        self.overflows.add_((flags & _LOST_CONTACTS).count_nonzero())
        return self._state(integrated, rest)

    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> State:
        fresh = torch.cat((qpos, qvel, torch.zeros_like(qvel)), dim=1)
        self._integrated.copy_(torch.where(mask[:, None], fresh, self._integrated))
        return self.state()

    def state(self) -> State:
        if self._current_poses:
            integrated, _, *rest = _simulate(self._number, self._integrated, None, None)
            return self._state(integrated, rest)
        return self.coordinates()

    def coordinates(self) -> State:
        qpos, qvel, _ = self._integrated.split(self._widths, dim=1)
        return State.of(qpos, qvel)

    def save(self) -> Tensor:
        return self._integrated

    def restore(self, saved: Tensor) -> None:
        self._integrated.copy_(saved)

    def simulate(self, integrated: Tensor, ctrl: Tensor | None, force: Tensor | None) -> list[Tensor]:
        """This is the operator's body. It does a control step or, with no `ctrl`, only computes the poses."""
        for field, part in zip(self._integrated_fields, integrated.split(self._widths, dim=1), strict=True):
            field.copy_(part)
        if ctrl is None:
            self._refresh()
        else:
            self._ctrl.copy_(ctrl)
            if force is not None:
                self._force.copy_(force)
            self._overflow_flags.zero_()
            self._advance()
        copies = (result.clone(memory_format=torch.contiguous_format) for result in self._results)
        return [torch.cat(self._integrated_fields, dim=1), *copies]

    def _state(self, integrated: Tensor, rest: list[Tensor]) -> State:
        qpos, qvel, _ = integrated.split(self._widths, dim=1)
        return State(qpos, qvel, *rest)

    def _field(self, name: str) -> Tensor:
        tensor: Tensor = wp.to_torch(getattr(self._data, name))
        return tensor

    def _physics(self) -> None:
        for _ in range(self._substeps):
            mjw.step(self._model, self._data)
        if self._current_poses:
            self._kinematics()

    def _kinematics(self) -> None:
        for stage in (mjw.kinematics, mjw.com_pos, mjw.com_vel):
            stage(self._model, self._data)


class _WarpGraph:
    """Holds Warp's kernels as a graph of Warp's own, which is launched in order with torch's work."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._graph: Any = None

    def __call__(self) -> None:
        between_graphs(self._run_and_capture if self._graph is None else self._launch)

    def _run_and_capture(self) -> None:
        """Runs the work and captures it, on Warp's own stream. This first run also compiles and loads kernels."""
        torch.cuda.synchronize()
        self._work()
        torch.cuda.synchronize()
        with no_garbage_collection(), wp.ScopedCapture() as capture:
            self._work()
        self._graph = capture.graph

    def _launch(self) -> None:
        wp.capture_launch(self._graph, stream=_as_warp_stream(torch.cuda.current_stream()))


@cache
def _as_warp_stream(stream: torch.cuda.Stream) -> Any:
    return wp.stream_from_torch(stream)
