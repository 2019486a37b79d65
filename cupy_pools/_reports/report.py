"""The report of where the memory went, as text or JSON."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from typing import Any, TextIO

from cupy_pools._backings.interface import Status, backing_of
from cupy_pools._base.optional_packages import import_cupy
from cupy_pools._base.output import PathLike, write_document
from cupy_pools._base.sizes import format_size
from cupy_pools._base.text import amount, name_of, plural, printable
from cupy_pools._pools.base import Pool, living_pools
from cupy_pools._pools.holders import Relief
from cupy_pools._pools.host import HostPoolBase
from cupy_pools._pools.installed import installed_pinned_pool, installed_pool
from cupy_pools._pools.memory_by_site import (
    Holding,
    as_entry,
    describe,
    from_rows,
    overflowed_from,
)
from cupy_pools._pools.pinned import PinnedMemoryPool
from cupy_pools._pools.pinned_allocator import replacement_of
from cupy_pools._pools.stats import Stats, format_hit_rate, format_overflow, format_pages
from cupy_pools._portable.placement import Placement
from cupy_pools._reports.delivery import FORMAT, NO_ALLOCATIONS, VERSION
from cupy_pools._reports.transfers import TransferTotals

_MOST_PHASES = 20


@dataclasses.dataclass(frozen=True)
class Phase:
    """The scopes of one name that have ended."""

    name: str | None  # None for all the names that came too late to be kept apart
    calls: int
    peak_bytes: int
    allocations: int


def describe_phases(phases: Sequence[Phase]) -> list[str]:
    """Return a line each for those with the highest peaks, in the order of first entry."""
    named = [phase for phase in phases if phase.name is not None]
    highest = set(sorted(named, key=lambda phase: -phase.peak_bytes)[:_MOST_PHASES])
    shown = [phase for phase in phases if phase in highest]
    if rest := [phase for phase in phases if phase not in highest]:
        calls = sum(phase.calls for phase in rest)
        allocations = sum(phase.allocations for phase in rest)
        shown.append(Phase(None, calls, max(phase.peak_bytes for phase in rest), allocations))
    names = ["(others)" if phase.name is None else printable(phase.name) for phase in shown]
    width = max(map(len, names), default=0)
    return [
        f"{name:<{width}}  peak {format_size(phase.peak_bytes)}, "
        f"{plural(phase.allocations, 'allocation')} in {plural(phase.calls, 'call')}"
        for name, phase in zip(names, shown, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Section:
    kind: str
    installed: bool
    stats: Stats
    raw_bytes: int
    raw_blocks: int
    phases: Sequence[Phase]
    sites: Sequence[Holding] | None  # at the peak
    placement: Placement | None = None
    fallbacks: Sequence[str] = ()
    backing: Status | None = None
    gave_way: Sequence[Relief] = ()
    overflowed: Sequence[Holding] = ()

    @classmethod
    def of(cls, pool: Pool, device: int, installed: bool) -> "Section":
        stats = pool.stats(device)
        engines = pool._used_pools()
        origins = engines[device].origins
        raw = (origins.raw_bytes, origins.raw_blocks) if pool._reports_raw_pointers else (0, 0)
        # A scope spans the pool's devices, so the first one that is reported has the phases.
        is_first = not any(engines[other].allocations for other in engines if other < device)
        phases = [Phase(*row) for row in pool._scope_counters.totals()] if is_first else []
        sites = (
            from_rows(origins.sites.holdings(True))
            if pool._scope_counters.keeps_sites
            else None
        )
        if isinstance(pool, HostPoolBase):
            return cls(
                pool._kind, installed, stats, *raw, phases, sites, *pool._whole_placement()
            )
        backing = backing_of(engines[device]).status()
        gave_way = list(pool._holders.gave_way[device].values())
        return cls(
            pool._kind,
            installed,
            stats,
            *raw,
            phases,
            sites,
            backing=backing,
            gave_way=gave_way,
            overflowed=overflowed_from(engines[device]),
        )

    def as_dict(self) -> dict[str, Any]:
        entry = {
            "kind": self.kind,
            "installed": self.installed,
            **dataclasses.asdict(self.stats),
            "cache_hit_rate": self.stats.cache_hit_rate,
            "raw_bytes": self.raw_bytes,
            "raw_blocks": self.raw_blocks,
            "phases": [dataclasses.asdict(phase) for phase in self.phases],
        }
        if self.sites is not None:
            entry["sites"] = list(map(as_entry, self.sites))
        if self.overflowed:
            entry["overflow_sites"] = list(map(as_entry, self.overflowed))
        if self.backing is not None:
            entry["backing"] = dataclasses.asdict(self.backing)
            entry["gave_way"] = [relief._asdict() for relief in self.gave_way]
        if self.placement is not None:
            entry["placement"] = dataclasses.asdict(self.placement)
            entry["fallbacks"] = list(self.fallbacks)
        return entry

    def as_lines(self, worker: int | None = None) -> list[str]:
        place = f"GPU {self.stats.device}" if self.kind == "device" else self.kind
        aside = "" if self.installed or self.kind == "host" else ", not the installed pool"
        rows = _rows(self.stats)
        rows += _labelled("backing", self.backing.describe() if self.backing else ())
        rows += _labelled("gave way", list(map(str, self.gave_way)))
        if self.stats.peak_overflow_bytes or self.overflowed:
            rows.append(("overflow", format_overflow(self.stats)))
            rows += _labelled("  in all", describe(self.overflowed))
        if self.placement is not None and self.placement.nbytes:
            rows.append(("placement", str(self.placement)))
        rows += [("fallback", text) for text in self.fallbacks]
        if self.raw_blocks:
            rows.append(
                ("raw pointers", f"{amount(self.raw_bytes, self.raw_blocks)} not deallocated")
            )
        rows += _labelled("phases", describe_phases(self.phases))
        rows += _labelled("at the peak", describe(self.sites or ()))
        return _titled(f"{place} memory", worker, aside, rows)


@dataclasses.dataclass(frozen=True)
class Report:
    sections: list[Section]
    replaced_by: str | None
    pinned_replaced_by: str | None
    worker: int | None = None  # the process id, unless this is the program itself
    transfers: TransferTotals | None = None

    @classmethod
    def gather(
        cls,
        installed: Collection[Pool | None],
        replaced_by: str | None,
        pinned_replaced_by: str | None,
    ) -> "Report":
        """Read the counters of every pool that has been used. Makes no CUDA call."""
        sections = [
            Section.of(pool, device, pool in installed)
            for pool in living_pools()
            for device in sorted(pool._used_pools())
        ]
        used = [section for section in sections if section.stats.allocations]
        traffic = [
            pool._traffic for pool in living_pools() if isinstance(pool, PinnedMemoryPool)
        ]
        return cls(used, replaced_by, pinned_replaced_by, transfers=TransferTotals.of(traffic))

    def write(self, file: TextIO | PathLike | None) -> None:
        write_document(file, self.as_json, self.as_text)

    def as_json(self) -> str:
        document: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "allocator_replaced_by": self.replaced_by,
            "pinned_allocator_replaced_by": self.pinned_replaced_by,
            "pools": [section.as_dict() for section in self.sections],
        }
        if self.transfers is not None:
            document["transfers"] = self.transfers.as_dict()
        return json.dumps(document, indent=2) + "\n"

    def as_text(self) -> str:
        lines = [line for section in self.sections for line in section.as_lines(self.worker)]
        if not self.sections:
            lines.append(NO_ALLOCATIONS)
        if self.transfers is not None:
            lines += _titled("large transfers", self.worker, "", self.transfers.rows())
        replaced = {"allocator": self.replaced_by, "pinned allocator": self.pinned_replaced_by}
        lines += [
            f"  CuPy's {kind} was replaced by {name} after install(); "
            "what that allocates elsewhere is not counted."
            for kind, name in replaced.items()
            if name is not None
        ]
        return "\n".join(lines) + "\n"


def current_report() -> Report:
    pool, pinned = installed_pool(), installed_pinned_pool()
    replaced_by = None
    if pool is not None:
        allocator = import_cupy().cuda.get_allocator()
        if getattr(allocator, "__self__", None) is not pool:
            replaced_by = name_of(allocator)
    pinned_replaced_by = None if pinned is None else replacement_of(pinned)
    return Report.gather((pool, pinned), replaced_by, pinned_replaced_by)


def _titled(
    title: str, worker: int | None, aside: str, rows: list[tuple[str, str]]
) -> list[str]:
    whose = "" if worker is None else f" of worker {worker}"
    return [
        f"cupy_pools report: {title}{whose}{aside}",
        *(f"  {label:<14}{text}" for label, text in rows),
    ]


def _labelled(label: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _rows(stats: Stats) -> list[tuple[str, str]]:
    size = format_size
    limit = f", limit {size(stats.limit_bytes)}" if stats.limit_bytes else ""
    rows = [
        (
            "peak",
            f"{size(stats.peak_live_bytes)} live, {size(stats.peak_reserved_bytes)} reserved",
        ),
        (
            "pool size",
            f"{size(stats.reserved_bytes)} in {plural(stats.segments, 'segment')}{limit}",
        ),
        ("live", amount(stats.live_bytes, stats.live_blocks)),
        ("free", f"{size(stats.free_bytes)}, largest block {size(stats.largest_free_bytes)}"),
    ]
    if stats.slack_bytes:
        rows.append(("slack", f"{size(stats.slack_bytes)} behind live blocks"))
    if stats.waiting_bytes:
        rows.append(("waiting", f"{size(stats.waiting_bytes)} for other streams to pass"))
    if stats.graph_bytes:
        rows.append(("CUDA graphs", f"{size(stats.graph_bytes)} held"))
    calls = [
        plural(stats.driver_allocations, "allocation"),
        plural(stats.driver_releases, "release"),
        *([plural(stats.events, "event")] if stats.events else []),
        *([plural(stats.barriers, "barrier")] if stats.barriers else []),
    ]
    took = f", in {stats.driver_seconds * 1000:,.1f} ms" if stats.driver_seconds else ""
    return [
        *rows,
        ("allocations", f"{stats.allocations:,}, cache hit rate {format_hit_rate(stats)}"),
        ("driver calls", ", ".join(calls) + took),
        *([("pages", format_pages(stats))] if stats.page_creations else []),
        (
            "free list",
            f"{stats.mean_free_list_length:.1f} blocks long and "
            f"{stats.mean_search_steps:.1f} search steps on average",
        ),
        (
            "slabs",
            f"{size(stats.slab_used_bytes)} used of {size(stats.slab_bytes)} "
            f"in {plural(stats.slabs, 'slab')}",
        ),
    ]
