"""The rank, from each launcher's variables."""

import os
import pickle
import warnings

import pytest

import wds_stages as ws
from tests.helpers import all_keys, real_keys
from tests.training.tokens import token_data, token_shards
from wds_stages.execution import launchers
from wds_stages.execution.ranks import Ranks, follow_trainer

BATCH_SCRIPT = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0"
SRUN = "SLURM_PROCID={} SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3"
MPIRUN = "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=3"


def under(variables):
    os.environ.update(each.split("=") for each in variables.split())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (0, 1)),
        ("RANK=-1 WORLD_SIZE= LOCAL_RANK=-1", (0, 1)),
        ("RANK=0", (0, 1)),
        ("RANK=2 WORLD_SIZE=3", (2, 3)),
        (SRUN.format(0), (0, 3)),
        (SRUN.format(2), (2, 3)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=7", (0, 4)),
        ("SLURM_PROCID=1 SLURM_NTASKS=4", (1, 4)),
        (f"{SRUN.format(1)} WORLD_SIZE=3", (1, 3)),
        (f"{SRUN.format(1)} RANK=1", (1, 3)),
        (f"{SRUN.format(1)} RANK=9 WORLD_SIZE=24", (9, 24)),  # srun torchrun
        (f"{BATCH_SCRIPT} RANK=1 WORLD_SIZE=2", (1, 2)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=1", (0, 1)),  # srun -n 1
        (MPIRUN.format(1), (1, 3)),
        (f"{MPIRUN.format(2)} SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", (2, 3)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2)),
    ],
)
def test_the_place(variables, place):
    under(variables)
    assert Ranks().get() == place
    assert list(ws.split_by_rank()(range(place[1]))) == [place[0]]
    assert ws.epoch_length(240, 1, num_workers=0).per_rank == 240 // place[1]


@pytest.mark.parametrize("launcher", [SRUN, MPIRUN])
def test_the_tasks_of_a_job_share_an_epoch(tmp_path, launcher):
    dataset, seen = token_data(token_shards(tmp_path, 20), 2), []
    for rank in range(3):
        under(launcher.format(rank))
        seen += real_keys(ws.WebLoader(dataset))
    assert sorted(seen) == all_keys(20)


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        f"{BATCH_SCRIPT} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4",  # salloc's shell
        f"{SRUN.format(2)} RANK=0 WORLD_SIZE=1",
        f"{MPIRUN.format(2)} WORLD_SIZE=1",
    ],
)
def test_one_process_in_a_job_of_several_says_so(variables):
    under(variables)
    with pytest.warns(UserWarning, match="rank 0 of 1 and reads all the data"):
        assert Ranks().get() == (0, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Ranks(world_size=1).get() == (0, 1)


def test_an_interactive_shell_is_one_process_and_an_srun_typed_there_is_not(monkeypatch, tmp_path):
    under(f"{SRUN.format(0)} SLURM_PTY_PORT=4000")
    monkeypatch.setattr(os, "ctermid", lambda: str(tmp_path / "terminal"))
    assert Ranks().get() == (0, 3)
    (tmp_path / "terminal").touch()
    with pytest.warns(UserWarning, match="SLURM_NTASKS is 8"):
        assert Ranks().get() == (0, 1)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("WORLD_SIZE=2 LOCAL_RANK=1", "there is no RANK"),
        (f"{BATCH_SCRIPT} WORLD_SIZE=4", "there is no RANK"),
        ("RANK=1", "there is no WORLD_SIZE"),
        ("RANK=2 WORLD_SIZE=2", "not below WORLD_SIZE"),
        ("RANK=one WORLD_SIZE=2", "RANK must be a whole number"),
    ],
)
def test_refusals(variables, message):
    under(variables)
    with pytest.raises((RuntimeError, ValueError), match=message):
        Ranks().get()


@pytest.mark.parametrize("name", ["LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"])
def test_only_the_first_task_of_a_node_prepares_data(name):
    built = []
    for rank in (1, 0):
        under(f"{name}={rank}")
        ws.DataModule(lambda: built.append(launchers.local_rank())).prepare_data()
    assert built == [0]


def test_a_trainers_place_reaches_spawned_workers_and_gives_way_to_a_given_one():
    under("RANK=3 WORLD_SIZE=4")
    follow_trainer((1, 2))
    try:
        assert (Ranks().get(), Ranks(0, 3).get()) == ((1, 2), (0, 3))
        pickled = pickle.dumps(Ranks())
    finally:
        follow_trainer(None)
    assert (pickle.loads(pickled).get(), Ranks().get()) == ((1, 2), (3, 4))
