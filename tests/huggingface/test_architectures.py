"""Under ShardTrainer, a model gets the loss and the gradient of its samples alone, or is refused before any step."""

import copy

import pytest
import torch
import transformers

import wds_stages as ws
from tests.huggingface.architectures import CASES, alone, gradient, written
from tests.scripts.with_transformers import RATE, RECENT, Trainer, arguments, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def test_there_are_thirty():
    assert len({name.split()[0].partition("For")[0] for name in CASES}) >= 30


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_the_gradient_are_those_of_the_samples_alone(name, tmp_path):
    if not hasattr(transformers, name.split()[0]):
        pytest.skip("this transformers is too old to have it")
    case = CASES[name]
    model, samples = case.model(), case.samples()
    reference, before = copy.deepcopy(model), torch.tensor(weights(model))
    data = ws.IndexedShards(written(samples, tmp_path / "shards")).compose(case.stage)
    trainer = Trainer(model, arguments(tmp_path, gradient_accumulation_steps=99), train_dataset=data)
    try:
        loss = trainer.train().training_loss
    except ValueError as error:
        if RECENT and not case.refused:
            raise
        assert "cannot keep packed samples apart" in str(error) and weights(model) == before.tolist()
        return
    expected = alone(reference, samples, case.weight)
    assert loss == pytest.approx(expected, rel=2e-5)
    step = (before - torch.tensor(weights(model))) / RATE
    assert (step - gradient(reference)).norm() < 1e-3 * gradient(reference).norm()
