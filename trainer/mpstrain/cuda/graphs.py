"""Records a function's GPU work as CUDA graphs, so that its hundreds of small kernels cost a few launches.

A replay runs no Python. A counter in a Python number would stand still, and an attribute that is given a new tensor at
each step would keep its first. Training would go on and learn from nonsense, so such state is looked for first.
"""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Result = TypeVar("Result")
Launch = Callable[[], None]

# This is deep enough for a task's own helpers and their lists, and goes no deeper into its simulator.
_DEPTH = 3
_VALUES = (bool, int, float, str, bytes, np.generic)


class _Recorder:
    """Captures the current stream into one graph after another, which share their memory."""

    def __init__(self, pool: "torch.cuda._POOL_HANDLE") -> None:
        self.launches: list[Launch] = []
        self._pool = pool
        self._open: torch.cuda.CUDAGraph | None = None

    def begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # Threads that belong to a user's libraries may go on calling CUDA.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph

    def end(self) -> None:
        graph, self._open = self._open, None
        if graph:
            graph.capture_end()
            self.launches.append(graph.replay)


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


class Recording(Generic[Result]):
    """Each call does the function's GPU work again, on the same memory, and none of its Python."""

    def __init__(self, launches: Sequence[Launch], result: Result) -> None:
        self._launches, self._result = launches, result

    def __call__(self) -> Result:
        for launch in self._launches:
            launch()
        return self._result


def record(functions: Sequence[Callable[[], Result]]) -> list[Recording[Result]]:
    """Records the functions without doing their work.

    Each must have run on the current stream before, and that stream must not be the default one.

    The recordings share their scratch memory, so a result that one allocates is valid until another is called.
    """
    # What the earlier runs left in torch's cache is of no use to a graph, which has a pool of its own.
    torch.cuda.empty_cache()
    pool = torch.cuda.graph_pool_handle()
    with no_garbage_collection():
        return [_record(function, _Recorder(pool)) for function in functions]


def refuse_waits(function: Callable[[], object]) -> None:
    """Runs the function, and raises RuntimeError where it would wait for the GPU.

    A capture would fail there too, but with a less clear error, and some releases of torch do not recover from that.
    """
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    finally:
        torch.cuda.set_sync_debug_mode(before)


def between_graphs(launch: Launch) -> None:
    """Launches another library's graph now or, in a recording, at this point of each replay.

    CUDA cannot capture the launch of a graph. Nor can Warp's kernels join torch's capture: for its loops Warp ends
    the capture and begins another, and torch routes a graph's allocations by the capture's ID.
    """
    if recorder := _recorder.get():
        recorder.end()
        recorder.launches.append(launch)
        recorder.begin()
    else:
        launch()


@contextlib.contextmanager
def side_stream() -> Iterator[None]:
    """Runs the block on a stream that can be captured, in order with the work before and after it."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector for a capture, which would be spoiled if an old graph or array were freed in it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _record(function: Callable[[], Result], recorder: _Recorder) -> Recording[Result]:
    recorder.begin()
    token = _recorder.set(recorder)
    try:
        result = function()
    except BaseException:
        # A spoiled capture fails again as it ends, and the first error is the one that tells why.
        with contextlib.suppress(RuntimeError):
            recorder.end()
        raise
    finally:
        _recorder.reset(token)
    recorder.end()
    return Recording(recorder.launches, result)


def changed_on_the_host(owner: object, step: Callable[[], object]) -> list[str]:
    """Calls `step`, and returns the names of the owner's attributes that it changed outside the GPU's memory."""
    before = dict(_attributes(owner, "self", _DEPTH))
    step()
    after = dict(_attributes(owner, "self", _DEPTH))
    return [name for name in before | after if not _is_same(before.get(name), after.get(name))]


def _attributes(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, np.ndarray):
        yield name, value.tobytes()
    elif isinstance(value, np.random.Generator):
        yield name, str(value.bit_generator.state)
    elif isinstance(value, Tensor):
        yield name, value
        if value.is_cpu:
            yield f"{name}'s values", value._version
    elif depth and (parts := list(_parts(value))):
        for suffix, part in parts:
            yield from _attributes(part, name + suffix, depth - 1)
    else:
        yield name, value


def _parts(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return ((f"[{index}]", part) for index, part in enumerate(value))
    return ((f".{key}", part) for key, part in getattr(value, "__dict__", {}).items())


def _is_same(old: object, new: object) -> bool:
    return old is new or (isinstance(old, _VALUES) and isinstance(new, _VALUES) and bool(old == new))
