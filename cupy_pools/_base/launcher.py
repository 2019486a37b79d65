"""This process's place in a parallel job, read from the launcher's variables without MPI."""

import os

IMPORTING_PID = os.getpid()  # most other modules load at their first use, perhaps in a fork

# The variables of the rank and of the number of ranks. Slurm's come last: an mpirun inside
# an allocation hands its ranks those of the batch script, or of its daemon on their node.
# torchrun's come first, since any of the others may have started it, once for each node.
_LAUNCHER_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",  # MPICH and its relatives
    "PMIX_RANK": None,
    "PALS_RANKID": None,  # Cray
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",  # LSF's jsrun
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}
# Slurm's is a list such as 4(x2),3, which begins with the largest.
_RANKS_ON_NODE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
    "JSM_NAMESPACE_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


class Launch:
    """A number is None if the launcher does not give it, or gives something else."""

    def __init__(self, variable: str, text: str, rank: int | None, size: int | None) -> None:
        self.variable, self.text, self.rank, self.size = variable, text, rank, size


def _number(text: str) -> int | None:
    digits = text.strip()
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) <= 18 else None


def _is_batch_script() -> bool:
    """Slurm calls the script itself task 0, although it runs alone."""
    is_step = "SLURM_STEP_ID" in os.environ or "SLURM_STEPID" in os.environ
    is_first = os.environ.get("SLURM_PROCID") == "0"
    return "SLURM_JOB_ID" in os.environ and is_first and not is_step


def _is_from_a_launcher(variable: str) -> bool:
    if variable == "RANK":  # a name that any script might use
        return "TORCHELASTIC_RUN_ID" in os.environ
    return not (variable == "SLURM_PROCID" and _is_batch_script())


def _read() -> Launch | None:
    for variable, size_variable in _LAUNCHER_VARIABLES.items():
        text = os.environ.get(variable, "")
        if text.strip() and _is_from_a_launcher(variable):
            size = _number(os.environ.get(size_variable, "")) if size_variable else None
            return Launch(variable, text, _number(text), size or None)
    return None


# Programs remove these variables before they start children, and stay the same rank.
_at_import = _read()


def launch() -> Launch | None:
    """Return None outside a launcher."""
    return _at_import or _read()


def ranks_on_node() -> int:
    """Return 1 where no launcher tells."""
    texts = (os.environ.get(variable, "") for variable in _RANKS_ON_NODE_VARIABLES)
    counts = (_number(text.partition("(")[0].partition(",")[0]) for text in texts)
    return next(filter(None, counts), 1) if launch() else 1


def is_later_rank() -> bool:
    """Whether another process is known to be rank 0, and speaks for the job."""
    job = launch()
    return job is not None and bool(job.rank)


def process_name() -> str:
    """Return what tells this process from the others of a job, where no rank does."""
    from _socket import gethostname  # `socket` is slow to load, and a program may hide it

    return f"{gethostname().replace(os.sep, '_')}-{os.getpid()}"
