"""Gives Warp results: its kernels run on the CPU, and torch is shown its arrays as if they were on the GPU."""

import weakref

import warp

from simulated_gpu import library
from simulated_gpu.warp_start import hide_missing_driver


class _Capture:
    """Notes MuJoCo Warp's stages in place of running them."""

    def __enter__(self):
        import mujoco_warp

        self.graph = []
        self._stages = {name: getattr(mujoco_warp, name) for name in ("step", "kinematics", "com_pos", "com_vel")}
        for name, stage in self._stages.items():
            setattr(mujoco_warp, name, lambda *args, stage=stage: self.graph.append((stage, args)))
        return self

    def __exit__(self, *_):
        import mujoco_warp

        vars(mujoco_warp).update(self._stages)


def _launch(graph, stream):
    if library.launch(stream.cuda_stream):
        raise RuntimeError("Graph launch error")
    library.enqueue(stream.cuda_stream, lambda: [stage(*args) for stage, args in graph])


def install():
    hide_missing_driver()
    set_device, to_torch = warp.set_device, warp.to_torch

    def to_gpu_tensor(array):
        from simulated_gpu.values import alias

        library.adopt(array.ptr, array.capacity)
        weakref.finalize(array, library.disown, array.ptr)
        return alias(to_torch(array), "cuda:0")

    warp.set_device = lambda _: set_device("cpu")
    warp.to_torch = to_gpu_tensor
    warp.is_mempool_enabled = lambda _: True
    warp.stream_from_torch = lambda stream: stream
    warp.ScopedCapture, warp.capture_launch = _Capture, _launch
