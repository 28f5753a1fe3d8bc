"""The weights of several models on one device, under one budget of memory.

Each weight keeps its address for life, so no graph is recorded again. Only the memory under it comes and
goes. A network passes its large weights through `lodged` as it loads, which does nothing with no arena.
"""

import gc
import hashlib
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from inkmill.pipeline.device.copies import Copies
from inkmill.pipeline.device.gpus import host_budget_bytes
from inkmill.pipeline.device.pages import GpuPages, HostPages, Pages

_ALIGNMENT = 512  # as torch's own allocator has it, since a library may choose its kernel by the address
_LOADING_BYTES = 4 * 2**30  # of a GPU, for reading ahead, converting and recording
_SAMPLED_BYTES = 2**14

loading: ContextVar["Arena | None"] = ContextVar("loading", default=None)


def lodged(weight: Tensor) -> Tensor:
    """A dense weight that will never change, in the place where it is to stay."""
    arena = loading.get()
    return arena.lodge(weight) if arena and weight.device == arena.device else weight


def held_once(weight: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`move(weight)`, which is on the host, unless another model has the same weight there."""
    arena = loading.get()
    return arena.share(weight, move) if arena else move(weight)


class Arena:
    """One thread changes it, and any may count its bytes. On a CPU, only weights count in the budget."""

    def __init__(self, device: torch.device, cap_gib: float | None) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self._bytes_per_second = 2e10 if self.on_gpu else 1e9  # until a switch has been timed
        self._pages: Pages = GpuPages(device) if self.on_gpu else HostPages()
        self._link = torch.cuda.Stream(device) if self.on_gpu else None
        self._copies = Copies(device)
        self._cap_bytes = int(cap_gib * 2**30) if cap_gib else None
        # Each model's pages. The one that ran last is last.
        self._models: OrderedDict[str, set[int]] = OrderedDict()
        self._mapped: set[int] = set()
        self._lodged: defaultdict[Hashable, list[tuple[Tensor, range]]] = defaultdict(list)
        self._on_host: dict[Hashable, Tensor] = {}
        self._end = 0
        self._newest = ""
        self.budget_bytes = 0  # for the pages and the jobs together
        self.measure()

    def measure(self) -> None:
        """Work out the budget. What torch holds now, such as graphs and small weights, is there to stay."""
        if not self.on_gpu:
            self.budget_bytes = self._cap_bytes or host_budget_bytes()
            return
        torch.cuda.empty_cache()
        self._fixed_bytes = torch.cuda.memory_reserved(self.device)
        free, total = torch.cuda.mem_get_info(self.device)
        reachable = free + self._bytes(self._mapped) - total // 100  # The libraries allocate too.
        self.budget_bytes = min(reachable, (self._cap_bytes or total) - self._fixed_bytes)

    def weight_bytes(self, models: Collection[str]) -> int:
        return self._bytes(self._pages_of(models))

    def missing_bytes(self, model: str) -> int:
        return self._bytes(self._models.get(model, set()) - self._mapped)

    def seconds_to_bring(self, model: str) -> float:
        return self.missing_bytes(model) / self._bytes_per_second

    def room_bytes(self) -> int:
        """What the model that is loading would leave for jobs, with no other in place."""
        self.measure()
        return self.budget_bytes - self.weight_bytes([self._newest])

    @contextmanager
    def adding(self, model: str) -> Iterator[None]:
        """Load a model in this block. If that fails, its pages are freed."""
        self._end += -self._end % self._pages.page_bytes  # A page that has been saved must not change.
        self._newest = model
        self._models[model] = set()
        token = loading.set(self)
        try:
            self._make_loading_room(0)
            yield
        except Exception:
            self.remove(model)
            raise
        finally:
            loading.reset(token)

    @torch.inference_mode()
    def lodge(self, weight: Tensor) -> Tensor:
        """A digest finds a weight that may be the same, and then every byte is compared."""
        own = self._models[self._newest]
        alike = self._lodged[_digest(weight)]
        for other, pages in alike:
            added = set(pages) - own
            own |= added
            if added - self._mapped:
                self._make_loading_room(self._bytes(added - self._mapped))
                self._restore(added - self._mapped)
                self._finish_copies()
            if torch.equal(_as_bytes(other), _as_bytes(weight)):
                return other
            own -= added

        size = self._pages.page_bytes
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + weight.nbytes
        pages = range(start // size, -(-self._end // size))
        own.update(pages)
        if new := set(pages) - self._mapped:
            self._make_loading_room(self._bytes(new))
            for page in new:
                self._pages.map(page)
                self._mapped.add(page)
        place = self._pages.view(start, weight.nbytes).view(weight.dtype)
        alike.append((place.as_strided(weight.shape, weight.stride()).copy_(weight), pages))
        return alike[-1][0]

    def share(self, weight: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
        digest = _digest(weight)
        other = self._on_host.get(digest)
        if other is None or not torch.equal(_as_bytes(other.to(self.device)), _as_bytes(weight)):
            other = self._on_host[digest] = move(weight)
        return other

    def remove(self, model: str) -> None:
        gone = self._models.pop(model) - self._pages_of(self._models)
        self._unmap(gone & self._mapped)
        self._pages.trim()
        for page in gone:
            self._copies.drop(page)
        for alike in self._lodged.values():
            alike[:] = [(weight, pages) for weight, pages in alike if gone.isdisjoint(pages)]
        self._on_host.clear()
        gc.collect()

    @torch.inference_mode()
    def save_all(self) -> None:
        """Copy the pages that may have to leave, so that no job waits for that."""
        everyones = set.intersection(*self._models.values())
        self._save(self._mapped - everyones)

    @torch.inference_mode()
    def fetch(self, model: str, beside: Collection[str], job_bytes: int) -> int:
        """Start to bring as much of a model as fits with those `beside` it and the jobs. Gives the bytes."""
        self._models.move_to_end(model)
        kept = self._pages_of([model, *beside])
        most = max(0, self.budget_bytes - job_bytes) // self._pages.page_bytes
        wanted = sorted(self._models[model] - self._mapped)[: max(0, most - len(kept & self._mapped))]
        self._evict(len(self._mapped) + len(wanted) - most, kept)
        if wanted and self.on_gpu:
            cached = torch.cuda.memory_reserved(self.device) - self._fixed_bytes
            if self._bytes(self._mapped) + self._bytes(wanted) + cached > self.budget_bytes:
                torch.cuda.empty_cache()
        self._restore(wanted)
        self._pages.trim()
        return self._bytes(wanted)

    def bring(self, model: str, beside: Collection[str], job_bytes: int) -> int:
        """Put all of a model in place, and make room for the jobs. Gives the bytes that had to come."""
        began = time.perf_counter()
        job_bytes = min(job_bytes, self.budget_bytes - self.weight_bytes([model, *beside]))
        count = self.fetch(model, beside, job_bytes)
        if self.missing_bytes(model):
            raise RuntimeError(f"There is no room for {model}.")
        self._finish_copies()
        if count > self.weight_bytes([model]) // 4:
            self._bytes_per_second = count / (time.perf_counter() - began)
        return count

    def _make_loading_room(self, coming_bytes: int) -> None:
        spare = _LOADING_BYTES if self.on_gpu else 0
        excess = self._bytes(self._mapped) + coming_bytes + spare - self.budget_bytes
        self._evict(-(-excess // self._pages.page_bytes), self._models[self._newest])
        self._pages.trim()

    def _evict(self, count: int, kept: set[int]) -> None:
        """Take so many pages, if there are any, from the models that ran longest ago."""
        if count > 0:
            last_use = {page: turn for turn, pages in enumerate(self._models.values()) for page in pages}
            leaving = sorted(self._mapped - kept, key=last_use.__getitem__)[:count]
            self._save(leaving)
            self._unmap(leaving)

    @torch.inference_mode()
    def _save(self, pages: Collection[int]) -> None:
        self._copies.save({page: self._view(page) for page in pages if page not in self._copies})

    def _unmap(self, pages: Collection[int]) -> None:
        if pages and self.on_gpu:
            torch.cuda.synchronize(self.device)  # Work that is queued may still read them.
        for page in pages:
            self._pages.unmap(page)
            self._mapped.remove(page)

    def _restore(self, pages: Collection[int]) -> None:
        for page in pages:
            self._pages.map(page)
            self._mapped.add(page)
            if self._link:
                with torch.cuda.stream(self._link):
                    self._copies.restore(page, self._view(page))
            else:
                self._copies.restore(page, self._view(page))

    def _finish_copies(self) -> None:
        if self._link:
            self._link.synchronize()

    def _view(self, page: int) -> Tensor:
        return self._pages.view(page * self._pages.page_bytes, self._pages.page_bytes)

    def _pages_of(self, models: Collection[str]) -> set[int]:
        return set().union(*(self._models[model] for model in models))

    def _bytes(self, pages: Collection[int]) -> int:
        return len(pages) * self._pages.page_bytes


def _as_bytes(weight: Tensor) -> Tensor:
    return weight.as_strided([weight.numel()], [1]).view(torch.uint8)


def _digest(weight: Tensor) -> Hashable:
    values = _as_bytes(weight)
    sample = values[:: len(values) // _SAMPLED_BYTES | 1].cpu().contiguous()
    return weight.shape, weight.stride(), weight.dtype, hashlib.sha256(sample.numpy().data).digest()
