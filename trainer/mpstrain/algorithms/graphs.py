"""Replays an update as one CUDA graph, so that its hundreds of small kernels cost a single launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from mpstrain.algorithms.adam import Losses

# Compilation, autotuning and library handles must all be behind us before a capture.
WARM_UPS = 3


class Graphed:
    """Each call is one real update: the first few run as they are, the later ones from the graph."""

    def __init__(self, update: Callable[[Tensor, Tensor], Losses]) -> None:
        self._update = update
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: tuple[Tensor, ...] = ()
        self._outputs: Losses = {}

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, rows: Tensor, noise: Tensor) -> Losses:
        self._calls += 1
        if self._calls <= WARM_UPS:
            return self._warm_up(rows, noise)
        if self._graph is None:
            self._graph = self._capture(rows, noise)
        for fixed, given in zip(self._inputs, (rows, noise), strict=True):
            fixed.copy_(given)
        self._graph.replay()
        return self._outputs

    def _warm_up(self, rows: Tensor, noise: Tensor) -> Losses:
        # On the stream of the capture, and with inputs laid out as then, or the capture would compile again.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            figures = self._update(rows.clone(), noise.clone())
        torch.cuda.current_stream().wait_stream(self._stream)
        return figures

    def _capture(self, rows: Tensor, noise: Tensor) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._inputs = rows.clone(), noise.clone()
        # The outer block puts the stream back even if the capture fails as it ends.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, stream=self._stream):
            self._outputs = self._update(*self._inputs)
        return graph
