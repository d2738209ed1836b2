"""A stream takes replay work to one kind of device. This is all that the pipelines know about devices."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor


class ReplayStream:
    """This base class is for the CPU, where work is done at once and the host is the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def staging(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns zeros in host memory that the device can copy from while the host goes on."""
        if self.device.type == "cuda":
            return torch.zeros(shape, dtype=dtype, pin_memory=True)
        # As with the ring, the memory comes from numpy because it asks for huge pages.
        return torch.from_numpy(np.zeros((*shape, dtype.itemsize), np.uint8)).view(dtype).view(shape)

    def memory(self, *shape: int) -> Tensor:
        """Returns zeros in the device's own memory."""
        return self.staging(*shape) if self.device.type == "cpu" else torch.zeros(shape, device=self.device)

    def submit(self, job: Callable[[], None]) -> None:
        """Starts a job. The one before must have been waited for."""
        job()

    def wait(self) -> None:
        """Returns once the job and its copies are done, so that the host may change what they read."""

    def fence(self) -> None:
        """Keeps later jobs behind the work that the learner has queued so far."""

    def close(self) -> None:
        self.wait()


class MainStream(ReplayStream):
    """The learner's own thread queues a job's copies behind its updates, and that keeps their order."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._done = torch.cuda.Event() if device.type == "cuda" else torch.mps.event.Event()
        self._done.record()

    def submit(self, job: Callable[[], None]) -> None:
        job()
        self._done.record()

    def wait(self) -> None:
        self._done.synchronize()


class SideStream(ReplayStream):
    """A background thread submits to a CUDA stream of its own, beside the learner's kernels."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._thread = ThreadPoolExecutor(1, "replay", torch.cuda.set_device, (device,))
        self._job: Future[None] | None = None

    def submit(self, job: Callable[[], None]) -> None:
        def run() -> None:
            with torch.cuda.stream(self._stream):
                job()
            self._stream.synchronize()

        self._job = self._thread.submit(run)

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()

    def fence(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()


def open_stream(device: torch.device, *, long_jobs: bool) -> ReplayStream:
    """Opens the stream that suits the device.

    Only CUDA can do long jobs on the side: Metal has no public streams, and is unsafe from a second thread.
    """
    if device.type == "cpu":
        return ReplayStream(device)
    return SideStream(device) if long_jobs and device.type == "cuda" else MainStream(device)


def free_bytes(device: torch.device) -> int | None:
    """Returns the device's free memory, or None where it has no memory of its own."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return None
