"""The text of an out-of-memory error: where the memory is, and what to do about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cupy_pools._backings.interface import Backing
from cupy_pools._base.sizes import MIB, format_size, round_up
from cupy_pools._native.core.device import DeviceCore
from cupy_pools._native.core.snapshots import read_counters, segment_blocks
from cupy_pools._native.heap.request import Request
from cupy_pools._pools.holders import Holder
from cupy_pools._pools.memory_by_site import Holding, describe, from_rows, listing
from cupy_pools._pools.other_caches import started_pytorch

# CUDA cannot tell this process's own context and libraries from what others hold.
_CONTEXT_DIVISOR = 32  # of the card
_LARGEST_CONTEXT = 1024 * MIB

_DROP_GRAPHS = (
    "Drop the graphs that you no longer launch, or pass protect_graphs='share' if "
    "you never launch two at once. protect_graphs=False lets any array share "
    "their memory, as on CuPy's pool."
)
_DROP_SHARING_GRAPHS = (
    "Drop the graphs that you no longer launch, and capture the largest first. "
    "Only temporaries are shared, and only between captures of the same code."
)
_PYTORCHS_GRAPHS = " PyTorch's graphs never share their tensors, so only dropping them helps."
_PLAIN_BUFFERS = " Buffers for MPI or CUDA IPC must then come from a second, plain pool."
_FREE_OTHERS = (
    "Free what other processes and libraries hold. A callback given to "
    "on_out_of_memory() can flush another library's cache."
)


@dataclass(frozen=True)
class Shortage:
    requested: int
    segment: int  # the least that the source would have to give for it
    live: int
    idle: int
    stranded: int
    rounding: int
    largest_free: int
    graphs: int
    about_graphs: str
    limit: int
    driver_free: int
    outside: int  # neither free nor this pool's
    total: int
    has_reserve: bool
    would_fit_in_pages: bool
    on_host: int
    overflow: int  # the option
    overflow_needed: int | None
    stays_on_segments: bool  # since others may be given its memory
    sites_now: list[Holding]
    sites_at_peak: list[Holding]

    @classmethod
    def measure(cls, pool: DeviceCore, backing: Backing, request: Request) -> "Shortage":
        source, host, requested = backing.source, backing.overflow, request.size
        total = source.capacity()
        driver_free = min(source.free_memory(), total)
        idle = backing.idle_bytes(pool)
        counters = read_counters(pool)
        rounding = _rounding(pool) if counters["slack_bytes"] else 0
        sites = pool.origins.sites if pool.origins.counters.keeps_sites else None
        return cls(
            requested=requested,
            segment=round_up(requested, source.granularity(requested, False)),
            live=counters["live_bytes"],
            idle=idle + counters["waiting_bytes"],
            stranded=max(counters["free_bytes"] - idle, 0) + counters["slack_bytes"] - rounding,
            rounding=rounding,
            largest_free=counters["largest_free_bytes"],
            graphs=counters["graph_bytes"],
            about_graphs=_advice_on_graphs(pool),
            limit=counters["limit_bytes"],
            driver_free=driver_free,
            outside=max(total - driver_free - counters["reserved_bytes"], 0),
            total=total,
            has_reserve=pool.heap.reserve_bytes > 0,
            would_fit_in_pages=backing.would_fit_in_pages(pool, requested),
            on_host=counters["overflow_bytes"],
            overflow=pool.heap.host_limit,
            overflow_needed=host.needed(pool, request) if host else None,
            stays_on_segments=backing.status().barred_because is not None,
            sites_now=from_rows(sites.holdings(False) if sites else ()),
            sites_at_peak=from_rows(sites.holdings(True) if sites else ()),
        )

    def explain(self, free_label: str, named: Sequence[Holder]) -> str:
        others = max(self.outside - sum(one.nbytes for one in named if not one.is_in_pool), 0)
        figures = {
            "requested": format_size(self.requested),
            "live": format_size(self.live),
            "idle": format_size(self.idle),
            "stranded in split segments": format_size(self.stranded),
            **({"rounding": format_size(self.rounding)} if self.rounding else {}),
            **({"held for CUDA graphs": format_size(self.graphs)} if self.graphs else {}),
            "largest free": format_size(self.largest_free),
            "limit": format_size(self.limit) if self.limit else "none",
            **({"overflow": self._overflow_figure()} if self.overflow else {}),
            free_label: format_size(self.driver_free),
            "held by others": format_size(others),
        }
        summary = ", ".join(" ".join(figure) for figure in figures.items()) + "."
        graphs = Holder("CUDA graphs", self.graphs, True, self.about_graphs)
        rest = Holder("other processes and libraries, and CUDA", others, False, _FREE_OTHERS)
        lines = [
            f"{format_size(holder.nbytes)}: {holder.name}"
            for holder in _largest_first([*named, graphs, rest])
        ]
        context = min(self.total // _CONTEXT_DIVISOR, _LARGEST_CONTEXT)
        return "\n".join(
            [
                summary,
                *([listing("Held by:", lines)] if named else []),
                *self._sites(),
                *self._overflow_advice(),
                next(self._advice([*named, graphs], rest._replace(nbytes=others - context))),
            ]
        )

    def _overflow_figure(self) -> str:
        return f"{format_size(self.on_host)} of {format_size(self.overflow)}"

    def _overflow_advice(self) -> Iterator[str]:
        if self.overflow_needed is None:
            return
        size = _at_least(self.overflow_needed).replace(" ", "")
        proviso = _PLAIN_BUFFERS if self.stays_on_segments else ""
        yield (
            f"overflow='{size}' would have served this request from host memory, which "
            f"kernels reach much more slowly.{proviso}"
        )

    def _sites(self) -> list[str]:
        lists = {"Live now:": self.sites_now, "Live at the peak:": self.sites_at_peak}
        if self.sites_now == self.sites_at_peak:
            lists = {"Live now, which is the peak:": self.sites_now}
        return [listing(heading, describe(sites)) for heading, sites in lists.items() if sites]

    def _advice(self, holders: Sequence[Holder], others: Holder) -> Iterator[str]:
        """Yield each step that would by itself have made enough room, the easiest first."""
        needed = self.live + self.stranded + self.rounding + self.graphs + self.requested
        needed -= self.on_host
        over_limit = needed - self.limit if self.limit else 0
        over_card = self.segment - self.driver_free - self.idle

        def is_enough(nbytes: int, is_in_pool: bool = True) -> bool:
            return nbytes > 0 and nbytes >= over_card and nbytes * is_in_pool >= over_limit

        if self.would_fit_in_pages:
            yield (
                "Pass backing='vmm', which would have served this request from the stranded "
                f"memory.{_PLAIN_BUFFERS}"
            )
        for holder in _largest_first(holders):
            if is_enough(holder.nbytes, holder.is_in_pool):
                yield holder.advice
        if is_enough(self.stranded) and self.has_reserve:
            yield "Leave out reserve and growth: live arrays keep their segments held."
        if over_card <= 0 < over_limit:
            yield f"Raise the limit: the job needs at least {_at_least(needed)}."
        if is_enough(self.stranded):
            yield (
                "Call free_all_blocks() before you make long-lived arrays, so that they are "
                "not cut from larger cached segments."
            )
        if is_enough(others.nbytes, is_in_pool=False):
            yield others.advice
        needed = self.live + self.rounding + self.requested
        yield f"Drop arrays or use smaller ones: the job needs at least {format_size(needed)}."


def _advice_on_graphs(pool: DeviceCore) -> str:
    advice = _DROP_SHARING_GRAPHS if pool.parked.shares_temporaries else _DROP_GRAPHS
    return advice if started_pytorch() is None else advice + _PYTORCHS_GRAPHS


def _largest_first(holders: Sequence[Holder]) -> list[Holder]:
    return sorted((one for one in holders if one.nbytes), key=lambda one: -one.nbytes)


def _at_least(nbytes: int) -> str:
    """Round up in the last digit shown, so that the figure is enough."""
    unit = 1 << min((nbytes.bit_length() - 1) // 10 * 10, 40)
    return format_size(round_up(10 * nbytes, unit) // 10)


def _rounding(pool: DeviceCore) -> int:
    """Return the slack that a segment made for that very block would have had too."""
    return sum(
        min(blocks[1][0], -blocks[0][0] % pool.heap.granule)
        for blocks in segment_blocks(pool)
        if len(blocks) == 2 and blocks[1][1] == "slack"
    )
