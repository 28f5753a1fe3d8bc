"""What every engine does around its work on a device: it measures the room, and sorts failures."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from inkmill.pipeline.device.arena import loading
from inkmill.pipeline.device.gpus import host_budget_bytes
from inkmill.pipeline.device.timeline import Moment
from inkmill.pipeline.errors import DeviceFault, GenerationError

log = logging.getLogger(__name__)


@contextmanager
def operation(device: torch.device, remedy: str) -> Iterator[None]:
    """Run on the device, and sort any failure into the job's or the device's."""
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with torch.inference_mode():
            yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise GenerationError(f"The device ran out of memory. {remedy}", code="out_of_memory") from error
    except Exception as error:
        try:
            Moment(device).wait()
        except RuntimeError:
            raise DeviceFault(str(error)) from error
        log.exception("An operation failed, but the device still answers")
        raise GenerationError(
            "The model failed on this job. The worker's log has the cause.", code="engine_error"
        ) from error


def free_bytes(device: torch.device, cap_gib: float | None) -> int:
    """What is left for jobs, now that the weights are in place."""
    if device.type == "cpu":
        return int(cap_gib * 2**30) if cap_gib else host_budget_bytes()
    if arena := loading.get():
        return arena.room_bytes()
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    if cap_gib:
        free = min(free, int(cap_gib * 2**30) - torch.cuda.memory_reserved(device))
    return int(0.97 * free)  # the rest covers fragments, and the libraries' own allocations
