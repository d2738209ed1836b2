"""Puts Warp on the simulated GPU, with null kernels.

Warp links CUDA's runtime statically, so no preloaded library can take its place. Instead, its native functions
are replaced where Python calls them. With SIMULATED_COMPILER=nvrtc, its kernels are really compiled.
"""

import ctypes
import itertools
import os
from pathlib import Path

from warp._src import build, context

from simulated_gpu import library
from simulated_gpu.warp_start import hide_missing_driver

# The handle of the first GPU's context, as in ../../driver.c.
_CONTEXT = 1
_ANSWERS = {
    "wp_cuda_driver_is_initialized": True,
    "wp_cuda_driver_version": 13000,
    "wp_cuda_device_get_count": 1,
    "wp_cuda_device_get_name": b"Simulated GPU",
    "wp_cuda_device_get_arch": int(os.environ.get("SIMULATED_ARCHITECTURE", 90)),
    "wp_cuda_device_get_sm_count": 132,
    "wp_cuda_device_get_max_shared_memory": 232448,
    "wp_cuda_device_is_uva": True,
    "wp_cuda_device_is_mempool_supported": True,
    "wp_cuda_device_get_primary_context": _CONTEXT,
    "wp_cuda_context_get_current": _CONTEXT,
    "wp_cuda_context_is_primary": True,
    "wp_cuda_configure_kernel_shared_memory": True,
    "wp_cuda_set_kernel_cluster_attrs": True,
    "wp_cuda_stream_is_blocking": True,
    "wp_cuda_graph_destroy": True,
    "wp_cuda_graph_exec_destroy": True,
    "wp_free_pinned": None,
}
_GIVE_HANDLES = ("wp_cuda_stream_create", "wp_cuda_event_create", "wp_cuda_load_module", "wp_cuda_get_kernel")
_ONLY_LAUNCH = ("wp_memset_device", "wp_array_copy_device", "wp_array_fill_device")


def _address(value):
    return getattr(value, "value", value)


def _give(reference, value):
    if reference is not None:
        reference._obj.value = value
    return True


class _Device:
    """The native functions that do something. Copies are real, since Warp reads back models that it uploaded."""

    def __init__(self):
        self._handles = itertools.count(1 << 40, 16)
        self._stream = None
        self._capture = 0

    def new_handle(self, *_):
        return next(self._handles)

    def launch(self, *_):
        return library.launch(self._stream) == 0

    def wp_cuda_launch_kernel(self, *_):
        return 0 if self.launch() else 1

    def wp_cuda_context_set_stream(self, _, stream, __):
        self._stream = stream

    def wp_alloc_device_default(self, _, size, *__):
        return library.allocate(size)

    def wp_alloc_pinned(self, size, *_):
        return library.allocate(size)

    def wp_free_device_default(self, _, start, *__):
        # What a graph frees, it allocates again at each replay.
        if not self._capture:
            library.release(_address(start))

    def wp_memcpy_d2d(self, _, target, source, size, *__):
        if not self._capture:
            ctypes.memmove(target, source, size)
        return self.launch()

    def wp_memcpy_d2h(self, *args):
        return not self._capture and self.wp_memcpy_d2d(*args)

    def wp_memtile_device(self, _, target, source, size, repeats):
        return self.wp_memcpy_d2d(_, target, ctypes.string_at(source, size) * repeats, size * repeats)

    wp_alloc_device_async = wp_alloc_device_default
    wp_free_device_async = wp_free_device_default
    wp_memcpy_h2d = wp_memcpy_d2d

    def wp_cuda_graph_begin_capture(self, _, stream, external, mode):
        self._capture = self.new_handle()
        return bool(external) or library.begin_capture(stream, mode) == 0

    def wp_cuda_graph_end_capture(self, _, stream, graph):
        self._capture = 0
        return library.end_capture(stream, graph) == 0

    def wp_cuda_stream_get_capture_id(self, _):
        return self._capture

    wp_cuda_stream_is_capturing = wp_cuda_stream_get_capture_id

    def wp_cuda_graph_create_exec(self, _, __, graph, executable):
        return _give(executable, _address(graph))

    def wp_cuda_graph_launch(self, graph, stream):
        return library.replay(graph, stream) == 0

    def wp_cuda_get_suggested_block_size(self, _, __, ___, block, grid):
        return _give(block, 256) and _give(grid, 528)

    def wp_cuda_device_get_memory_info(self, _, free, total):
        return _give(free, 70 << 30) and _give(total, 80 << 30)


class _NativeLibrary:
    """Warp's own, but for the functions that need a GPU."""

    def __init__(self, real):
        self._real, self._device = real, _Device()

    def __getattr__(self, name):
        stand_in = self._stand_in(name)
        # Warp sets `argtypes` on each function, which a method would not allow.
        function = (lambda *args: stand_in(*args)) if stand_in else getattr(self._real, name)
        setattr(self, name, function)
        return function

    def _stand_in(self, name):
        if name in _GIVE_HANDLES:
            return self._device.new_handle
        if name in _ONLY_LAUNCH:
            return self._device.launch
        if hasattr(self._device, name):
            return getattr(self._device, name)
        needs_gpu = name.startswith("wp_cuda_") and "compile" not in name and "toolkit" not in name
        return (lambda *_: _ANSWERS.get(name, 0)) if needs_gpu or name in _ANSWERS else None


def install():
    hide_missing_driver()
    load = context.Runtime.load_dll

    def load_library(runtime, path):
        return _NativeLibrary(load(runtime, path)) if path.endswith("/warp.so") else load(runtime, path)

    context.Runtime.load_dll = load_library
    if os.environ.get("SIMULATED_COMPILER") != "nvrtc":
        build.build_cuda = lambda source, architecture, output, **_: Path(output).touch()
