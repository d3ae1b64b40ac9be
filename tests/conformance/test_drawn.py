"""A random pipeline keeps the five guarantees, or is refused for a fault that it was given.

`PIPELINES=0:2000 pytest tests/conformance/test_drawn.py` tries other seeds.
"""

import itertools
import os
import re
from unittest import mock

import pytest

import wds_stages as ws
from tests.conformance import guarantees
from tests.conformance.drawn import draw_case, write_all
from tests.conformance.guarantees import essence
from tests.servers import http_server

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDS = range(*map(int, os.environ.get("PIPELINES", "0:30").split(":")))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with http_server(tmp_path_factory.mktemp("drawn")) as running:
        yield running


@pytest.fixture(scope="module")
def written(server):
    return write_all(server.folder)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline(seed, written, server, monkeypatch):
    monkeypatch.setattr("webdataset.handlers.time", mock.Mock())  # it pauses after each warning
    case = draw_case(seed, written, server)
    print(case.program)
    try:
        check(case)
    except ValueError as error:
        if not any(re.search(cause, str(error)) for cause in case.faults + case.excuses):
            raise
        # Only a bad sample may wait until it is reached.
        if not isinstance(error, ws.SampleError):
            with pytest.raises(type(error)):
                [len(each.loader(0, ranks)) for each in (case.pipeline, case.changed) for ranks in case.legs]
    else:
        assert not case.faults, "it was not refused"


def check(case):
    pipeline, rng, world_size = case.pipeline, case.rng, case.legs[0]
    loaders, epoch = pipeline.loaders(world_size), 0 if pipeline.rule.endless else rng.choice([0, 0, 3])
    for loader in loaders:
        loader.set_epoch(epoch)
    first, second, states = guarantees.check_epochs(pipeline, loaders)

    rank, done = rng.randrange(world_size), rng.randint(1, len(states))
    loader = pipeline.loader(rank, world_size, case.workers)
    guarantees.check_same_batches(loader, states[done - 1], first[rank][done:] or second[rank])

    if len(states) > 1:
        done = rng.randrange(1, len(states))
        guarantees.check_other_ranks(case.changed, case.legs[1:], states[done - 1], first, done)

    if not (pipeline.rule.endless or epoch):
        both, short = first[rank] + second[rank], pipeline.loader(rank, world_size, steps=case.steps)
        passes = itertools.chain.from_iterable(itertools.repeat(short))
        assert list(map(essence, itertools.islice(passes, len(both)))) == list(map(essence, both))
        assert short.epoch == len(both) // case.steps
