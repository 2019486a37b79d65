"""The report's part on staged transfers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cupy_pools._base.sizes import format_size
from cupy_pools._base.text import plural
from cupy_pools._pools.traffic import Flow, Traffic


@dataclasses.dataclass(frozen=True)
class TransferTotals:
    uploads: Flow
    downloads: Flow
    idle_result_bytes: int

    @classmethod
    def of(cls, traffic: Sequence[Traffic]) -> "TransferTotals | None":
        """Return None if there is nothing to tell."""
        up, down = _total([one.up for one in traffic]), _total([one.down for one in traffic])
        idle = sum(one.results.idle_bytes for one in traffic if one.results is not None)
        return cls(up, down, idle) if up.transfers or down.transfers or idle else None

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        flows = {"to the GPU": self.uploads, "from the GPU": self.downloads}
        rows = [(label, _describe(flow)) for label, flow in flows.items() if flow.transfers]
        if self.idle_result_bytes:
            rows.append(("idle", f"{format_size(self.idle_result_bytes)} kept for results"))
        return rows


def _total(flows: Sequence[Flow]) -> Flow:
    return Flow(*map(sum, zip(*map(dataclasses.astuple, flows), strict=True)))


def _describe(flow: Flow) -> str:
    rate = flow.bytes / flow.seconds / 1e9
    return f"{format_size(flow.bytes)} in {plural(flow.transfers, 'array')}, at {rate:.1f} GB/s"
