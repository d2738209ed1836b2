"""MuJoCo Warp. Its arrays are torch tensors without a copy, and on CUDA a control step is one graph."""

import gc
from collections.abc import Callable

import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from mpstrain.env import Context
from mpstrain.simulators.base import Scene, Simulator, State

# For each world, sized for the G1 lying on the floor.
_MAX_CONTACTS, _MAX_CONSTRAINTS = 128, 256


class WarpSimulator(Simulator):
    def __init__(self, scene: Scene, context: Context) -> None:
        model, self._substeps, variations, self._current_poses = scene
        self._stream = None
        if context.device.type == "cuda":
            # One stream for torch and Warp keeps their kernels in order with no wait. It is Warp's,
            # because torch's default stream cannot be captured.
            self._stream = wp.stream_to_torch(str(context.device))
            self._stream.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(self._stream)
        derived = ("body_subtreemass", "body_invweight0", "dof_invweight0") if "body_mass" in variations else ()
        self._model = mjw.put_model(model, dict.fromkeys((*variations, *derived), context.num_envs))
        self._model.opt.warn_overflow = False
        self._data = mjw.make_data(model, context.num_envs, nconmax=_MAX_CONTACTS, njmax=_MAX_CONSTRAINTS)
        for name, values in variations.items():
            wp.to_torch(getattr(self._model, name)).copy_(torch.from_numpy(values))
        if derived:
            mjw.set_const(self._model, self._data)
        self._state = State(*(wp.to_torch(getattr(self._data, name)) for name in State._fields))
        self._ctrl = wp.to_torch(self._data.ctrl)
        self._integrated = (self._state.qpos, self._state.qvel, wp.to_torch(self._data.qacc_warmstart))
        self._advance = self._as_graph(self._physics)
        self._refresh = self._as_graph(self._kinematics) if scene.current_poses else lambda: None

    def step(self, ctrl: Tensor, kick: Tensor | None = None) -> State:
        self._ctrl.copy_(ctrl)
        if kick is not None:
            self._state.qvel[:, :2] += kick
        self._advance()
        return self._state

    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> State:
        for field, fresh in zip(self._integrated, (qpos, qvel, torch.zeros_like(qvel)), strict=True):
            field.copy_(torch.where(mask[:, None], fresh, field))
        self._refresh()
        return self._state

    def save(self) -> Tensor:
        return torch.cat(self._integrated, dim=1)

    def restore(self, saved: Tensor) -> None:
        widths = [field.shape[1] for field in self._integrated]
        for field, part in zip(self._integrated, saved.split(widths, dim=1), strict=True):
            field.copy_(part)

    def _physics(self) -> None:
        for _ in range(self._substeps):
            mjw.step(self._model, self._data)
        if self._current_poses:
            self._kinematics()

    def _kinematics(self) -> None:
        for stage in (mjw.kinematics, mjw.com_pos, mjw.com_vel):
            stage(self._model, self._data)

    def _as_graph(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._stream is None or not wp.is_mempool_enabled(wp.get_device()):
            return work
        work()  # Compiles and loads the kernels. Every world is placed afresh before it is used.
        # An array that the collector freed now would have its release recorded in the graph.
        gc.collect()
        gc.disable()
        try:
            with wp.ScopedCapture() as capture:
                work()
        finally:
            gc.enable()
        return lambda: wp.capture_launch(capture.graph)
