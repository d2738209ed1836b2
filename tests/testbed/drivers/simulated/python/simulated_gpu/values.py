"""Gives torch's CUDA operations results.

Each runs twice. The real one allocates its outputs, meets the rules of a capture, and launches kernels that do
nothing. Then its twin on the CPU is queued on the stream. The GPU's memory is the host's, so the twin works on
views of the same addresses, and holds no tensor alive: a graph reads whatever lies there when it is replayed.

Triton's kernels have no twin, so `torch.compile` changes nothing here. With SIMULATED_COMPILER=trace it does
everything but generate code, and `interpreted` executes that code too.
"""

import collections
import contextlib
import functools
import os
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from simulated_gpu import library

aten = torch.ops.aten
_COMPUTE_NOTHING = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten.record_stream,
    aten.resize_,
    aten.set_,
    aten._unsafe_view,
    aten.is_pinned,
}
# torch wants a generator's offset to be a multiple of this.
_OFFSET_STEP = 4
_capture = threading.local()


def alias(tensor, device):
    """The same memory, as a tensor on that kind of device."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device(device), storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_cpu(value):
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return alias(value, "cpu")
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    return value


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not value.is_cuda


def _by_value(value):
    """A kernel takes a single number from the host as it is at the launch."""
    return value.clone() if _is_on_host(value) and not value.dim() else value


def _involves_gpu(value):
    return value.is_cuda if isinstance(value, torch.Tensor) else getattr(value, "type", None) == "cuda"


def _take_seed(generator):
    """The seed of a generator's next draw. The real kernels' own steps of the offset cannot be seen in a capture."""
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    return hash((generator.initial_seed(), offset)) % 2**63


class _Twin:
    def __init__(self, op, args, kwargs, outputs):
        self._op = op
        self._args, self._kwargs, self._outputs = tree_map(on_cpu, (args, kwargs, tree_leaves(outputs)))
        if "generator" in kwargs:
            self._kwargs["generator"] = None
        # One for each time that it is still to run.
        self.seeds = collections.deque()

    def __call__(self):
        with _disable_current_modes(), torch._C._AutoDispatchBelowADInplaceOrView():
            results = self._draw() if self.seeds else self.results()
            for output, result in zip(self._outputs, tree_leaves(results), strict=True):
                # Batch norm saves statistics on CUDA that it leaves empty on the CPU.
                if output is not None and output is not result and output.shape == result.shape:
                    output.copy_(result)

    def results(self):
        return self._op(*self._args, **self._kwargs)

    def _draw(self):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seeds.popleft())
            return self.results()


class Values(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        # Otherwise each process would spend seconds on importing Dynamo.
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tree_leaves((args, kwargs))
        if op.is_view or op.overloadpacket in _COMPUTE_NOTHING or not any(map(_involves_gpu, inputs)):
            return op(*args, **kwargs)
        if op.namespace != "aten":
            # An operator that is written in Python calls others, which need their twins.
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        if op is aten.copy_.default and _is_plain_transfer(*args[:2]):
            return op(*args, **kwargs)
        return _run_twice(op, args, kwargs)


def _is_plain_transfer(target, source):
    """A copy between the host and the GPU with no kernel in it. The library does those itself."""
    alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    return alike and source.is_cpu != target.is_cpu and target.is_contiguous() and source.is_contiguous()


@contextlib.contextmanager
def _muted():
    """torch's own launches and copies have no effect in here."""
    library.mute(True)
    try:
        yield
    finally:
        library.mute(False)


def _run_twice(op, args, kwargs):
    stream, capturing = torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing()
    generator = None
    if torch.Tag.nondeterministic_seeded in op.tags:
        generator = kwargs.get("generator") or torch.cuda.default_generators[torch.cuda.current_device()]
    offset = generator.get_offset() if generator and not capturing else None
    with _muted():
        outputs = op(*args, **kwargs)

    if _shape_depends_on_values(op, args):
        library.wait_for(stream)
        results = _Twin(op, args, kwargs, None).results()
        return results.cuda() if isinstance(results, torch.Tensor) else results
    twin = _Twin(op, tree_map(_by_value, args), kwargs, outputs)
    if generator and capturing:
        _capture.graph.draws.append((twin, generator))
    elif generator:
        generator.set_offset(offset)
        twin.seeds.append(_take_seed(generator))
    library.enqueue(stream, twin, in_graph=capturing)
    # The host may use its own tensors at once.
    if any(_is_on_host(value) and value.dim() for value in tree_leaves(args)) or _is_on_host(outputs):
        library.wait_for(stream)
    return outputs


def _shape_depends_on_values(op, args):
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or op.overloadpacket in (aten.nonzero, aten.masked_select)


class _Graph(torch.cuda.CUDAGraph):
    """Gives each random operation in it a fresh seed at each replay, from its generator as that is then."""

    def capture_begin(self, *args, **kwargs):
        self.draws, _capture.graph = [], self
        with _disable_current_modes(), _muted():
            super().capture_begin(*args, **kwargs)

    def replay(self):
        for twin, generator in self.draws:
            twin.seeds.append(_take_seed(generator))
        offsets = [(generator, generator.get_offset()) for _, generator in self.draws]
        with _disable_current_modes(), _muted():
            super().replay()
        for generator, offset in offsets:
            generator.set_offset(offset)


def _compile(compile_for_real, function, **options):
    """When tracing, Dynamo and AOTAutograd rewrite the function, and what they leave runs operation by operation."""
    if os.environ.get("SIMULATED_COMPILER") != "trace":
        return function
    from torch._dynamo.backends.common import aot_autograd

    def interpret(graph, _):
        def run(inputs):
            with Values():
                return torch.fx.Interpreter(graph).boxed_run(inputs)

        run._boxed_call = True
        return run

    traced = compile_for_real(function, **options | {"backend": aot_autograd(fw_compiler=interpret), "options": None})

    def call(*args, **kwargs):
        # Dynamo passes over code that runs under a dispatch mode.
        with _disable_current_modes():
            return traced(*args, **kwargs)

    return call


def _by_way_of_the_host(make):
    """torch turns its dispatch modes off while it makes a tensor from Python's or numpy's data."""

    def make_and_move(data, *args, device=None, **options):
        made = make(data, *args, **options)
        return made if device is None else made.to(device)

    return make_and_move


def _after_all_work(empty_cache):
    """Freeing memory runs the waiting twins under the allocator's lock. They need the GIL, which autograd's thread may
    hold while it waits for that lock.
    """

    def wait_and_empty():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        empty_cache()

    return wait_and_empty


def give_results(mode):
    """From now on, torch's operations go through this mode."""
    torch.cuda.empty_cache = _after_all_work(torch.cuda.empty_cache)
    torch.tensor, torch.as_tensor = map(_by_way_of_the_host, (torch.tensor, torch.as_tensor))
    torch.cuda.CUDAGraph = _Graph
    # torch prints with dispatch modes turned off, and so would compute what it shows with null kernels.
    show = torch._tensor_str._str
    torch._tensor_str._str = lambda tensor, **options: show(tensor.cpu() if tensor.is_cuda else tensor, **options)
    # cuDNN's operators have no twin on the CPU.
    torch.backends.cudnn.enabled = False
    mode.__enter__()


def install():
    torch.compile = functools.partial(_compile, torch.compile)
    give_results(Values())
