import importlib
import re
from collections import Counter

import pytest
import torch
from PIL import Image

from tests.helpers import ROOT, read_streamed, run, shared, torchrun

EXAMPLES = ROOT / "examples"
pytestmark = pytest.mark.xdist_group("examples")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    assert "480 images" in run(EXAMPLES / "write_images.py", cwd=folder, warm=True)
    return folder


def falls(output):
    losses = [float(loss) for loss in re.findall(r"epoch \d: loss ([\d.]+)", output)]
    return len(losses) == 3 and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("real", [False, True], ids=["drawings", "photos"])
def test_demo(tmp_path, real):
    output = run(EXAMPLES / "demo.py", *[shared("data/photos")] if real else [], cwd=tmp_path, warm=True)
    epochs = re.findall(r"epoch \d: 240 images, 240 distinct, .* loss ([\d.]+)", output)
    assert len(epochs) == 5 and float(epochs[-1]) < 0.93 * float(epochs[0])
    assert 0 < float(re.search(r"cropped +([\d.]+)%", output)[1]) < 8
    assert Image.open(tmp_path / "shards/demo.png").height > 500


@pytest.mark.parametrize(
    ("name", "expected"),
    [("tokens", r"; [0-9]\.\d% padding"), ("speech", r"\(\d+, \d+\): \d\.\d% padding"), ("video", r"\(\d, 3, 17, ")],
)
def test_writing_and_loading(tmp_path, name, expected):
    assert re.search(expected, run(EXAMPLES / f"{name}.py", cwd=tmp_path, warm=True))


def test_streamed_training_learns(folder):
    assert falls(run(EXAMPLES / "train_streamed.py", cwd=folder, warm=True))


def test_multiscale_training_learns(folder):
    assert falls(torchrun(2, EXAMPLES / "train_ddp.py", "--multiscale", cwd=folder))


def test_latents_are_cached_once_by_two_ranks_and_trained_on(tmp_path):
    output = torchrun(2, EXAMPLES / "latents.py", shared("data/photos"), cwd=tmp_path)
    assert falls(output) and output.count("on 240 latents") == 3
    assert len([*tmp_path.glob("latents/*.wsidx")]) == len([*tmp_path.glob("latents/*.tar")]) == 8
    keys = [sample["__key__"] for sample in read_streamed(tmp_path.glob("latents/*.tar"))]
    assert len(keys) == len(set(keys)) == 240


def test_packed_tokens_train_a_language_model_on_two_ranks(tmp_path):
    output = torchrun(2, EXAMPLES / "train_packed.py", 200, cwd=tmp_path)
    lines = re.findall(r"(\d+) steps, loss ([\d.]+) to ([\d.]+), [\d,]+ real tokens/s", output)
    assert len(lines) == 3 and all(float(last) < float(first) for _, first, last in lines)
    assert int(lines[0][0]) <= int(lines[1][0]) < int(lines[2][0])


def test_photos_packed_as_patches_train_a_vit(tmp_path):
    output = run(EXAMPLES / "train_patches.py", shared("data/photos"), cwd=tmp_path, warm=True)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+) on 240 images; 9\d% of slots", output)]
    assert len(losses) == 3 and losses[-1] < 1.5  # guessing among the 5 classes gives 1.61


def test_reweighting_follows_the_loss_and_repeats_nothing(tmp_path):
    output = run(EXAMPLES / "reweight.py", cwd=tmp_path, warm=True)
    hard = [int(share) for share in re.findall(r"hard (\d+)%", output)]
    assert 45 <= hard[0] <= 55 and hard[-1] > 80
    assert re.search(r"\n(\d{4}) samples, \1 distinct", output)


@pytest.mark.parametrize("model", ["qwen2vl", "llava"])
def test_packed_chats_with_images_give_their_own_loss_under_fsdp_and_go_on_after_a_kill(model, tmp_path, monkeypatch):
    pytest.importorskip("transformers", "5.27")
    script, options = ROOT / "tests/scripts/vision_language.py", ("--model", model)
    monkeypatch.setenv("FATAL_STEP", "4")
    first = torchrun(2, script, *options, cwd=tmp_path, succeeds=False)
    assert float(re.search(r"'eval_loss': '([\d.]+)", first)[1]) == pytest.approx(
        loss_alone(model, tmp_path, monkeypatch), abs=1e-3
    )
    if model == "qwen2vl":
        monkeypatch.delenv("FATAL_STEP")
        second = torchrun(3, script, *options, "--resume", cwd=tmp_path)
        assert float(re.search(r"'eval_loss': '([\d.]+)", second)[1]) < 3.3  # the weights are the checkpoint's
        lines = {
            ranks: [line.split() for path in tmp_path.glob(f"keys-{ranks}-*") for line in path.open()]
            for ranks in (2, 3)
        }
        kept = [line for line in lines[2] if int(line[0]) < 3] + lines[3]
        assert Counter(Counter(key for line in kept for key in line[1:]).values()) == {2: 90}


def loss_alone(name, folder, monkeypatch):
    import transformers

    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("train_vision_language")
    example.processor = importlib.import_module("tiny_vision_language").parts(name)[1]
    model, losses = transformers.AutoModelForImageTextToText.from_pretrained(folder / "models" / name), []
    for sample in read_streamed(folder.glob("shards/*.tar")):
        inputs = {key: torch.as_tensor(value) for key, value in example.encode(sample).items()}
        inputs = {key: value[None] if value.ndim == 1 else value for key, value in inputs.items()}
        losses += [model(**inputs).loss.item()] * int((inputs["labels"][0, 1:] != -100).sum())
    return sum(losses) / len(losses)
