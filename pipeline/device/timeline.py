"""The host runs ahead of a GPU. These are the ways to send it data and to follow it without stalling it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. A plain `.to()` would first wait for everything that is queued."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, valid once a later `Moment` has passed."""
    return tensor.to("cpu", non_blocking=True)


class Moment:
    """The point at which the device has done all that was asked of it so far."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    @property
    def passed(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._clock - earlier._clock
        return float(earlier._event.elapsed_time(self._event)) / 1000


class SideStream:
    """A second queue of work, which a GPU runs beside the usual one, and first if it must choose."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def uses(self, *tensors: Tensor) -> None:
        """Once these are dropped, their memory is not given out again until this stream has caught up."""
        if self._stream:
            for tensor in tensors:
                tensor.record_stream(self._stream)

    @contextmanager
    def following(self) -> Iterator[None]:
        """The block's work starts after all that is queued so far, and later work does not wait for it."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
            with torch.cuda.stream(self._stream):
                yield
        else:
            yield


class Meter:
    """Adds up one job's shares of the device's time."""

    def __init__(self) -> None:
        self._charges: tuple[float, Sequence[tuple[Moment, Moment, float]]] = (0.0, ())

    def charge(self, start: Moment, end: Moment, share: float = 1.0) -> None:
        seconds, pending = self._read()
        self._charges = (seconds, (*pending, (start, end, share)))

    @property
    def seconds(self) -> float:
        """The total so far. Any thread may ask."""
        try:
            return self._read()[0]
        except RuntimeError:  # a failed device answers no questions
            return self._charges[0]

    def _read(self) -> tuple[float, Sequence[tuple[Moment, Moment, float]]]:
        seconds, pending = self._charges
        while pending and pending[0][1].passed:
            (start, end, share), *pending = pending
            seconds += share * end.seconds_since(start)
        return seconds, pending
