"""Each trainer's example, on 2 ranks: run whole, then stopped in mid-epoch and resumed."""

import re
import shutil

import pytest
import torch
import webdataset as wds
from safetensors.torch import load_file

from examples.drawings import COLOURS, drawings
from tests.helpers import ROOT, torchrun

pytestmark = pytest.mark.xdist_group("trainer examples")
# The step to stop at, which is inside the last epoch, and where the weights are.
EXAMPLES = {
    "ddp": (20, lambda folder: torch.load(folder / "ddp.pt")["model"]),
    "lightning": (20, lambda folder: torch.load(folder / "lightning.ckpt")["state_dict"]),
    "accelerate": (20, lambda folder: load_file(folder / "accelerate/model.safetensors")),
    "transformers": (17, lambda folder: load_file(folder / "transformers/model.safetensors")),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What write_images.py would write, but fewer and smaller."""
    folder = tmp_path_factory.mktemp("trainers")
    (folder / "shards").mkdir()
    with wds.ShardWriter(f"{folder}/shards/images-%06d.tar", maxcount=18, verbose=0) as writer:
        for number, (label, image) in enumerate(drawings(8 * 18)):
            writer.write({"__key__": f"{number:06d}", "jpg": image.reduce(3), "cls": list(COLOURS).index(label)})
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_learns_and_a_resumed_run_ends_with_the_same_weights(folder, name):
    stop, weights = EXAMPLES[name]

    def launch(*flags):
        output = torchrun(2, ROOT / f"examples/train_{name}.py", *flags, cwd=folder)
        losses = re.findall(r"(?:epoch \d: loss |'eval_loss': '?)([\d.]+)", output)
        return output, list(map(float, losses)), weights(folder / "checkpoints")

    output, losses, whole = launch()
    assert len(losses) == 3 and losses[-1] < (0.8 if name == "transformers" else 0.5) * losses[0], output
    assert name != "lightning" or output.count("on 18 validation images") == 3
    # The learning rate falls evenly over the three epochs, whatever the number of ranks.
    assert name != "accelerate" or re.findall(r"lr ([\d.]+)", output) == ["0.0025", "0.0020", "0.0015"]
    shutil.rmtree(folder / "checkpoints")
    stopped = launch("--stop", stop)[2]
    output, losses, resumed = launch("--resume")
    assert len(losses) == 1, output
    assert not all(torch.equal(stopped[part], whole[part]) for part in whole)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
