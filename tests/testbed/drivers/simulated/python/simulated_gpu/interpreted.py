"""Executes the Triton kernels that Inductor generates for the GPU, with Triton's interpreter.

Each kernel is queued on its stream as a call of the interpreter on CPU views of its tensors, so a graph can hold it.
The matmuls and the other operations between the kernels get their results from `values`.

The interpreter runs one block after another, so it shows no race. This file patches private parts of torch and Triton,
and needs attention when either is upgraded.
"""

import dataclasses
import functools
import inspect

import numpy as np
import torch
import triton.language as tl
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter

from simulated_gpu import library, values

# Each of these is called after a kernel has run, with the kernel and the tensors that it writes.
watchers = []

# These functions of libdevice have other names in torch. The rest are found by their own.
_NAMES_IN_TORCH = {"mul_rn": "mul", "nearbyint": "round", "finitef": "isfinite", "isfinited": "isfinite"}


class _ValuesBetweenKernels(values.Values):
    @classmethod
    def ignore_compile_internals(cls):
        """The mode is off while Dynamo and Inductor work, and on while their result runs."""
        return True


def _launch(kernel, *args, stream, **kwargs):
    # A GPU would time the block sizes that Inductor proposes, and take the fastest. Here that has the fewest blocks.
    blocks = max(kernel.configs, key=lambda proposed: proposed.kwargs.get("XBLOCK", 1))
    args, grid = kernel._interpret_args_grid(args, blocks)
    with _disable_current_modes():
        args = [values.on_cpu(arg) for arg in args]
    written = [arg for name, arg in zip(kernel.fn.arg_names, args, strict=False) if "out_ptr" in name]

    def execute():
        # Lanes that are masked off may divide by zero.
        with _disable_current_modes(), np.errstate(all="ignore"):
            kernel.fn[grid](*args, **kwargs, **blocks.kwargs)
            for watch in watchers:
                watch(kernel, written)

    if library.launch(stream):
        raise RuntimeError(f"CUDA refused to launch {kernel.fn.__name__}")
    library.enqueue(stream, execute, in_graph=torch.cuda.is_current_stream_capturing())


def _as_triton(array, dtype):
    return interpreter.ReduceScanOpInterface(None, None).to_tensor(array, dtype)


def _libdevice(name, *operands):
    """The interpreter has no libdevice, so torch computes its functions."""
    function = getattr(torch, _NAMES_IN_TORCH.get(name, name), None)
    if function is None:
        raise NotImplementedError(f"Add torch's name for libdevice.{name} to _NAMES_IN_TORCH.")
    operands = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
    result = function(*(torch.from_numpy(operand.handle.data.copy()) for operand in operands)).numpy()
    is_block = any(operand.type.is_block() for operand in operands)
    return _as_triton(result if is_block else result[0], tl.int1 if result.dtype == bool else operands[0].dtype)


def _reduce_by_halves(reduction, operands):
    """The interpreter would combine one element at a time. A block's sides are powers of two."""
    axis = reduction.axis
    while operands[0].handle.data.shape[axis] > 1:
        halves = [[_as_triton(half, x.dtype) for half in np.split(x.handle.data, 2, axis)] for x in operands]
        combined = reduction.combine_fn(*(first for first, _ in halves), *(second for _, second in halves))
        operands = combined if isinstance(combined, tuple) else (combined,)
    return [
        _as_triton(x.handle.data if reduction.keep_dims else x.handle.data.squeeze(axis), x.dtype) for x in operands
    ]


def _cast(usual_cast, source, target):
    """The interpreter cuts a number down to bfloat16, where a GPU rounds it. It keeps the bits in a uint16."""
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if target.scalar != tl.bfloat16:
        return usual_cast(source, target)
    rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _complete_the_interpreter():
    # It would patch Triton's language anew at each call inside a kernel, which is slow.
    interpreter._patch_lang(triton_helpers.maximum.fn)
    interpreter._patch_lang(tl.sum.fn)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    builder = interpreter.interpreter_builder
    # As on a GPU, a kernel then checks the indices that it computes from data.
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    builder.cast_impl = functools.partial(_cast, builder.cast_impl)
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    for name, _ in inspect.getmembers(triton_helpers.libdevice, inspect.isfunction):
        setattr(triton_helpers.libdevice, name, functools.partial(_libdevice, name))


def install():
    _complete_the_interpreter()
    CachingAutotuner.run = _launch
    # Nothing is built, so there is no work for other processes.
    config.compile_threads = 1
    # Inductor pads a matmul where it times that to be faster, and here nothing can be timed.
    config.shape_padding = False
    # A backward pass would be compiled at its first call, with the mode on.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    values.give_results(_ValuesBetweenKernels())
