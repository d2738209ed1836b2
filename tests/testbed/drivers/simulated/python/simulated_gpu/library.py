"""The functions of ../../device.cpp and ../../runtime.cpp that the Python half calls."""

import ctypes
import itertools
import os
import traceback
from ctypes import POINTER, c_bool, c_int, c_long, c_size_t, c_void_p

_library = ctypes.CDLL("libcuda.so.1")
_Job = ctypes.CFUNCTYPE(None, c_long)


def _function(name, *parameters, result=c_int):
    function = getattr(_library, name)
    function.argtypes, function.restype = parameters, result
    return function


mute = _function("simulated_mute", c_bool)
read_memory = _function("simulated_read_memory", c_bool)
launch = _function("simulated_launch", c_void_p)
allocate = _function("simulated_allocate", c_size_t, result=c_void_p)
release = _function("simulated_release", c_void_p)
adopt = _function("simulated_adopt", c_void_p, c_size_t)
disown = _function("simulated_disown", c_void_p)
begin_capture = _function("cudaStreamBeginCapture", c_void_p, c_int)
end_capture = _function("cudaStreamEndCapture", c_void_p, POINTER(c_void_p))
replay = _function("cudaGraphLaunch", c_void_p, c_void_p)
wait_for = _function("cudaStreamSynchronize", c_void_p)
_enqueue = _function("simulated_enqueue", c_void_p, _Job, c_long)

_jobs, _numbers = {}, itertools.count()


def enqueue(stream, work, *, in_graph=False):
    """Has `work` called when the stream gets to it: once, or at each replay of the graph that is being captured."""
    number = next(_numbers)
    _jobs[number] = work, in_graph
    _enqueue(stream, _run, number)


@_Job
def _run(number):
    work, in_graph = _jobs[number]
    if not in_graph:
        del _jobs[number]
    try:
        work()
    except Exception:
        # As a kernel's failed assertion does, this ends the process's use of the GPU.
        traceback.print_exc()
        os._exit(70)
