"""The names of the `CUPY_POOLS_*` variables, and the words that switch them on and off."""

PREFIX = "CUPY_POOLS_"
REPORT_VARIABLE = PREFIX + "REPORT"
TRACE_VARIABLE = PREFIX + "TRACE"
TRANSFERS_VARIABLE = PREFIX + "TRANSFERS"

# `cupy-pools run` leaves these for its hook. Only the last is not passed on to workers.
PYTHON_VARIABLE = "_CUPY_POOLS_PYTHON"
TRACE_PATH_VARIABLE = "_CUPY_POOLS_TRACE"
TORCH_VARIABLE = "_CUPY_POOLS_TORCH"
REPORT_OWNER_VARIABLE = "_CUPY_POOLS_REPORT"  # the program's process id, and its report's file
PROGRAM_VARIABLE = "_CUPY_POOLS_PROGRAM"  # holds the descriptor of the trace, or NO_TRACE
NO_TRACE = "-"  # Windows removes a variable that is set to ""

# For tests on a GPU: use the driver that needs CuPy alone.
RUNTIME_ONLY_VARIABLE = "_CUPY_POOLS_RUNTIME_ONLY"

SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def as_switch(text: str) -> bool | None:
    return SWITCHES.get(text.strip().lower())


def variable_for(option: str) -> str:
    return PREFIX + option.upper()
