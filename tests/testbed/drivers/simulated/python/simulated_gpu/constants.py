"""Gives Inductor the right constants to write into its kernels.

While it compiles, Inductor computes some constants on the GPU and reads others back from there. With null kernels each
would come out as zero, and a different program would be compiled from the one that a GPU gets.
"""

import functools

from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from simulated_gpu import library
from simulated_gpu.values import on_cpu


class _OnTheCpu(TorchDispatchMode):
    """Inductor takes only the numbers from these results, and their devices from elsewhere."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs or {}))


def install():
    fold, read = UniformValueConstantFolder.run, GraphLowering.get_attr

    @functools.wraps(fold)
    def fold_on_the_cpu(folder):
        with _OnTheCpu():
            return fold(folder)

    @functools.wraps(read)
    def read_what_was_uploaded(*args, **kwargs):
        library.read_memory(True)
        try:
            return read(*args, **kwargs)
        finally:
            library.read_memory(False)

    UniformValueConstantFolder.run, GraphLowering.get_attr = fold_on_the_cpu, read_what_was_uploaded
