"""What our transforms and collates tell a stage, and what the stage tells them."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..core.checks import function
from ..core.errors import Problem
from ..core.factory import Made, factory, is_factory
from ..core.shape import Shape
from .fields import FieldSpec

Transform: TypeAlias = Callable[[Any, Shape, np.random.Generator], Any]
Collate: TypeAlias = Callable[[list[Any]], Any]

IGNORED = -100  # the label that torch's cross entropy skips
LOSS_MASKS = ("assistant_masks", "completion_mask")  # TRL's, which are 0 where a token carries no loss
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# By transformers' convention these have one entry for each of the `input_ids`; `labels` only in a decoder.
PER_TOKEN = ("labels", "attention_mask", "position_ids", "special_tokens_mask", *TOKEN_TYPES, *LOSS_MASKS)


class Decodes(NamedTuple):
    """A media field that a transform decodes. Of sound and frames, it takes only the sample's `__span__`."""

    kind: Literal["image", "sound", "frames"]  # "frames": as many as the batch's shape says
    field: FieldSpec | None  # None for the one field of that kind
    key: str  # where it puts the result
    together: tuple[FieldSpec, ...] = ()  # fields that go with it, and are never the one to measure
    sample_rate: int | None = None
    fps: float | None = None
    stride: int = 1


@dataclass(frozen=True)
class Needs:
    """The attribute `needs` of a transform or a collate. Of one that has none, the stage assumes nothing."""

    opaque: bool = False  # it runs code of the user's, which may read or change any field

    # Of a transform
    decodes: tuple[Decodes, ...] = ()
    rng: bool = True  # making a generator takes as long as viewing an array

    # Of a collate
    rows: bool | None = None  # whether it takes rows of samples, as `pack_batched` gives them
    tokens: FieldSpec | None = None  # the field that it packs
    per_token: tuple[FieldSpec, ...] = ()  # those that must be as long, where a sample has them
    labels: FieldSpec = "labels"  # the field that it takes the targets from
    whole: tuple[FieldSpec, ...] = ()  # those that it hands on whole, such as the images that the tokens refer to
    padded: tuple[FieldSpec, ...] = ()  # the fields that it pads, each to its own longest
    axis: int = 0
    exactly: int | None = None  # the length that it pads or cuts to
    multiple: int = 1

    def padded_length(self, longest: int) -> int:
        return self.exactly or longest + -longest % self.multiple


def needs_of(step: Any) -> Needs:
    """Of a transform or a collate, or of None."""
    needs = getattr(step, "needs", None)
    return needs if isinstance(needs, Needs) else Needs(opaque=step is not None)


class FrameCount(NamedTuple):
    """How a stage counted each clip's frames. It asks for no more than that count finds."""

    fps: float | None
    stride: int


# Set while a transform runs. `fit_video` takes the buckets' rate from it, and refuses to go at another pace.
FRAME_COUNT: ContextVar[FrameCount | None] = ContextVar("wds_stages_frame_count", default=None)
# False where a `__span__` of whole numbers counts something else than a clip's frames, such as the tokens beside it.
SPAN_IN_FRAMES: ContextVar[bool] = ContextVar("wds_stages_span_in_frames", default=True)


def transformed(transform: Transform, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
    if (result := transform(sample, shape, rng)) is None:
        raise Problem("became None in the transform; make the transform return the sample")
    return result


@dataclass(frozen=True)
class Chain(Made):
    transforms: tuple[Transform, ...]

    @property
    def needs(self) -> Needs:
        each = list(map(needs_of, self.transforms))
        return Needs(
            opaque=any(needs.opaque for needs in each),
            decodes=tuple(decodes for needs in each for decodes in needs.decodes),
            rng=any(needs.rng for needs in each),
        )

    def __call__(self, sample: Any, shape: Shape, rng: np.random.Generator) -> Any:
        for transform in self.transforms:
            sample = transformed(transform, sample, shape, rng)
        return sample


@factory
def chain(*transforms: Transform) -> Chain:
    """A transform that runs several in turn. The stage still sees which field ours decode, and at what frame rate.

    >>> double = lambda sample, shape, rng: {"x": 2 * sample["x"]}
    >>> chain(double, double)({"x": 3}, Shape(), np.random.default_rng())
    {'x': 12}
    """
    for transform in transforms:
        check_step("transform", transform)
    return Chain(transforms)


def check_step(name: str, step: Any) -> None:
    """Refuses what is no transform or collate, such as `fit_image` without its parentheses."""
    function(name, step)
    if is_factory(step):
        raise TypeError(f"{step.__name__} makes a {name}; call it, as in {name}={step.__name__}(...)")
