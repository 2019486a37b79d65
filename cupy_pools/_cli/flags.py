"""The flags that `run` shares with other commands, and the variables that they become."""

import os

from cupy_pools._base.output import choose_destination
from cupy_pools._base.variables import (
    PREFIX,
    REPORT_VARIABLE,
    TRACE_VARIABLE,
    TRANSFERS_VARIABLE,
    variable_for,
)


class Flag:
    """It takes a value, which the help calls `metavar`, or else stands for `const`."""

    def __init__(self, option: str, text: str, metavar: str = "", const: str = "") -> None:
        self.option, self.help, self.metavar, self.const = option, text, metavar, const


POOL_FLAGS = {
    "--limit": Flag("limit", "the most to reserve on each GPU, such as 20GiB or 90%%", "SIZE"),
    "--reserve": Flag("reserve", "one segment to take at the first allocation", "SIZE"),
    "--growth": Flag("growth", "the size of further segments", "SIZE"),
    "--max-idle": Flag(
        "max_idle", "the most idle memory to keep; or auto (the default) or none", "SIZE"
    ),
    "--protect-graphs": Flag(
        "protect_graphs",
        "share lets CUDA graphs that never run at once share their temporaries",
        "HOW",
    ),
    "--no-protect-graphs": Flag(
        "protect_graphs", "let CUDA graphs share memory, as on CuPy's pool", const="0"
    ),
    "--backing": Flag(
        "backing",
        "malloc for segments, vmm for an arena, or auto (the default) for both",
        "KIND",
    ),
    "--overflow": Flag(
        "overflow", "the most host memory to use, slowly, for what a GPU lacks", "SIZE"
    ),
}
JOB_FLAGS = {
    **POOL_FLAGS,
    "--report": Flag("report", "write the report here (JSON for .json), not to stderr", "FILE"),
    "--no-report": Flag("report", "write no report", const="0"),
    "--sites": Flag("sites", "show which lines held the memory at the peak", const="1"),
    "--debug": Flag("debug", "find overruns and writes to dropped arrays", const="1"),
    "--no-transfers": Flag("transfers", "leave copies to and from NumPy to CuPy", const="0"),
    "--trace": Flag("trace", "record every allocation, for replay (gzipped for .gz)", "FILE"),
}
RUN_FLAGS = {
    **JOB_FLAGS,
    "--numba": Flag("numba", "have Numba allocate from the pool too", const="1"),
    "--torch": Flag("torch", "have PyTorch allocate from the pool too", const="1"),
}


def pool_options(given: dict[str, str]) -> dict[str, str | bool]:
    """Check the pool's flags, and return those that were given as its keywords."""
    from cupy_pools._base.options import POOL_OPTIONS, option_from_text, parse_overflow

    options = {
        option: option_from_text(option, given[option], "--" + option.replace("_", "-"))
        for option in POOL_OPTIONS
        if option in given
    }
    parse_overflow(options.get("overflow", 0), options.get("backing"))
    return options


def export_options(given: dict[str, str]) -> None:
    """Turn flags into variables, so that the program's own install() sees them too."""
    variables = {name for name in os.environ if name.upper().startswith(PREFIX)}
    if "transfers" in given:
        os.environ[TRANSFERS_VARIABLE] = given["transfers"]
    has_pool_options = (
        given.keys() - {"report", "trace", "transfers", "numba", "torch"}
        or variables - {REPORT_VARIABLE, TRACE_VARIABLE}
        or "CUPY_GPU_MEMORY_LIMIT" in os.environ
    )
    if has_pool_options:  # loading their parsers is much of the time that `run` takes
        from cupy_pools._base.options import (
            cupys_limit,
            options_from_environment,
            parse_overflow,
        )

        os.environ.update({variable_for(name): given[name] for name in pool_options(given)})
        options = options_from_environment()
        parse_overflow(options.get("overflow", 0), options.get("backing"))
        cupys_limit()
    if "report" in given:
        os.environ[REPORT_VARIABLE] = str(choose_destination(given["report"], "--report"))
    elif isinstance(destination := choose_destination(True), str):
        os.environ[REPORT_VARIABLE] = destination  # workers may start in another folder
