"""How replay work reaches each kind of device. This is all that the pipelines know about devices."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor


class Lane:
    """On the CPU: work is done at once, and the host is the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def staging(self, *shape: int) -> Tensor:
        """Host memory that the device can copy from while the host goes on."""
        if self.device.type == "cuda":
            return torch.empty(shape, pin_memory=True)
        # As for the ring: numpy asks for huge pages.
        return torch.from_numpy(np.empty(shape, np.float32))

    def memory(self, *shape: int) -> Tensor:
        """The device's own."""
        return self.staging(*shape) if self.device.type == "cpu" else torch.empty(shape, device=self.device)

    def free_bytes(self) -> int | None:
        """None where the device has no memory of its own."""
        return None

    def submit(self, job: Callable[[], None]) -> None:
        job()

    def drain(self) -> None:
        """For a job: waits for the copies that it has started, so that it may reuse their staging."""

    def wait(self) -> None:
        """Returns once the job and its copies are done."""

    def fence(self) -> None:
        """Keeps later jobs behind the work that the learner has queued so far."""

    def close(self) -> None:
        self.wait()


class MetalLane(Lane):
    """Metal has no public streams, and is unsafe to submit to from a second thread. One queue keeps order."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._done = torch.mps.event.Event()
        self._done.record()

    def free_bytes(self) -> int:
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()

    def submit(self, job: Callable[[], None]) -> None:
        job()
        self._done.record()

    def drain(self) -> None:
        self._done.record()
        self.wait()

    def wait(self) -> None:
        self._done.synchronize()


class CudaLane(Lane):
    """A background thread submits to a side stream, beside the learner's kernels."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._thread = ThreadPoolExecutor(1, "replay", torch.cuda.set_device, (device,))
        self._job: Future[None] | None = None

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def submit(self, job: Callable[[], None]) -> None:
        def run() -> None:
            with torch.cuda.stream(self._stream):
                job()
            self.drain()

        self._job = self._thread.submit(run)

    def drain(self) -> None:
        self._stream.synchronize()

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()

    def fence(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()


def open_lane(device: torch.device) -> Lane:
    return {"cuda": CudaLane, "mps": MetalLane}.get(device.type, Lane)(device)
