"""What the program that started this process says of its rank, in the environment."""

from __future__ import annotations

import os
from typing import NamedTuple

# The names of (rank, size), innermost launcher first: mpirun in a SLURM job starts its daemons with srun, so
# there SLURM's variables count nodes. PMI's are set by MPICH's and Intel's mpirun.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
# SLURM numbers its own steps (batch, extern, interactive) from here up, and srun's from 0.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Launch(NamedTuple):
    rank: int
    size: int
    variable: str  # the one that gives the size


def number(name: str) -> int | None:
    """A variable's value; None if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if text and not text.removeprefix("-").isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text) if text and int(text) >= 0 else None  # scripts write -1 for "not distributed"


def launches() -> list[Launch]:
    """Each launcher that gives both a rank and a size, innermost first."""
    found = []
    for rank_name, size_name in (*_VARIABLES, *_slurm_variables()):
        rank, size = number(rank_name), number(size_name)
        if rank is None or size is None:
            continue
        if rank >= size:
            raise ValueError(f"{rank_name} is {rank}, which is not below {size_name}, {size}; fix the job's script")
        found.append(Launch(rank, size, size_name))
    return found


def local_rank() -> int:
    """This process's number on its node."""
    return next((rank for rank in map(number, _LOCAL_RANKS) if rank is not None), 0)


def _slurm_variables() -> list[tuple[str, str]]:
    """Nothing in a batch script or an interactive shell, which has the variables but is the only task that runs."""
    step, tasks = number("SLURM_STEP_ID"), number("SLURM_STEP_NUM_TASKS")
    in_step = tasks is not None if step is None else step < _FIRST_SPECIAL_STEP
    if not number("SLURM_PROCID") and (not in_step or _in_interactive_shell()):
        return []
    return [("SLURM_PROCID", "SLURM_NTASKS" if tasks is None else "SLURM_STEP_NUM_TASKS")]


def _in_interactive_shell() -> bool:
    """Under `srun --pty`. The tasks of an srun typed in that shell inherit the variable, but have no terminal."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
