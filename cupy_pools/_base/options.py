"""Options as keywords and as `CUPY_POOLS_*` variables, and errors for misspelt ones."""

# `cupy-pools run` checks options, so what is slow to load is imported late or for typing alone.
from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Mapping

from cupy_pools._base.sizes import Size, parse_size
from cupy_pools._base.variables import (
    PREFIX,
    REPORT_VARIABLE,
    SWITCHES,
    TRACE_VARIABLE,
    TRANSFERS_VARIABLE,
    as_switch,
    variable_for,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal, ParamSpec, TypeVar

    P = ParamSpec("P")
    R = TypeVar("R")
    ProtectGraphs = bool | Literal["share"]
    MaxIdle = Size | Literal["auto"] | None
else:
    ProtectGraphs, MaxIdle = bool | str, Size | str | None


def parse_switch(text: str, name: str) -> bool:
    switch = as_switch(text)
    if switch is None:
        raise ValueError(f"{name}={text!r} is not one of {', '.join(SWITCHES)}")
    return switch


def require_switch(value: object, name: str) -> None:
    if value not in (True, False):
        raise TypeError(f"{name}={value!r} is not True or False")


def parse_protect_graphs(text: str, name: str) -> ProtectGraphs:
    if text.strip().lower() == "share":
        return "share"
    try:
        return parse_switch(text, name)
    except ValueError as error:
        raise ValueError(f"{error}, share") from None


def require_protect_graphs(value: object) -> None:
    if value not in (True, False, "share"):
        raise TypeError(f"protect_graphs={value!r} is not True or False, nor 'share'")


def parse_growth(value: object, name: str) -> Size:
    growth = parse_size(value, name)
    if not growth:
        raise ValueError(
            f"{name}={value!r} is no step: expected a size above 0. "
            "To forbid growth, set the limit to the reserve"
        )
    return growth


def parse_max_idle(value: object, name: str) -> MaxIdle:
    word = value.strip().lower() if isinstance(value, str) else None
    if value is None or word == "none":
        return None
    if word == "auto":
        return "auto"
    try:
        return parse_size(value, name)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}; or 'auto' or None") from None


def parse_backing(value: object, name: str) -> str:
    backing = value.strip().lower() if isinstance(value, str) else None
    if backing not in ("auto", "malloc", "vmm"):
        raise ValueError(f"{name}={value!r} is not 'auto', 'malloc' or 'vmm'")
    return backing


def check_debug(debug: object, backing: object, overflow: object) -> None:
    require_switch(debug, "debug")
    is_vmm = parse_backing(backing, "backing") == "vmm"
    if debug and (is_vmm or parse_size(overflow, "overflow")):
        other = "backing='vmm'" if is_vmm else f"overflow={overflow!r}"
        raise ValueError(
            f"debug mode stays on segments, and {other} needs the arena: leave one of them out"
        )


def parse_overflow(value: object, backing: object, allocator: object = None) -> Size:
    overflow = parse_size(value, "overflow")
    if overflow and (backing == "malloc" or allocator is not None):
        other = "backing='malloc'" if allocator is None else "allocator"
        raise ValueError(
            f"overflow={value!r} needs the arena, which {other} rules out: drop one of them"
        )
    return overflow


POOL_OPTIONS: dict[str, Callable[[str, str], object]] = {
    "limit": parse_size,
    "reserve": parse_size,
    "growth": parse_growth,
    "max_idle": parse_max_idle,
    "protect_graphs": parse_protect_graphs,
    "backing": parse_backing,
    "debug": parse_switch,
    "sites": parse_switch,
    "overflow": parse_size,
}


def option_from_text(option: str, text: str, name: str) -> str | bool:
    """Check the variable or flag `name`, and return it as `MemoryPool` takes that option."""
    value = POOL_OPTIONS[option](text, name)
    return value if isinstance(value, bool | str) else text


def cupys_limit() -> Size:
    text = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "")
    return parse_size(text, "CUPY_GPU_MEMORY_LIMIT") if text.strip() else Size()


def environment_allows_transfers() -> bool:
    text = os.environ.get(TRANSFERS_VARIABLE, "")
    return not text.strip() or parse_switch(text, TRANSFERS_VARIABLE)


def options_from_environment() -> dict[str, Any]:
    """Return `MemoryPool`'s keywords. An empty variable counts as unset."""
    known = [*map(variable_for, POOL_OPTIONS), REPORT_VARIABLE, TRACE_VARIABLE]
    known.append(TRANSFERS_VARIABLE)
    environment_allows_transfers()
    for variable, text in os.environ.items():
        if variable.upper().startswith(PREFIX) and variable not in known:
            raise ValueError(explain_unknown("variable", variable, text, known))
    options = {}
    for option in POOL_OPTIONS:
        text = os.environ.get(variable_for(option), "")
        if text.strip():
            options[option] = option_from_text(option, text, variable_for(option))
    check_debug(
        options.get("debug", False), options.get("backing", "auto"), options.get("overflow", 0)
    )
    return options


def options_of_both_pools(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a device pool that also apply to the pinned pool beside it."""
    return {name: options[name] for name in ("sites", "debug") if name in options}


def explains_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Make an unknown keyword's TypeError list the keywords that exist."""
    import inspect

    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in kwargs.items():
            if name not in known:
                raise TypeError(explain_unknown("option", name, value, known))
        return function(*args, **kwargs)

    return checked


def explain_unknown(kind: str, name: str, value: object, known: Collection[str]) -> str:
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    hint = f" (did you mean {by_lower_case[close[0]]}?)" if close else ""
    return f"unknown {kind} {name}={value!r}{hint}: the {kind}s are {', '.join(known)}"
