"""Bucketed, multi-scale and multigrid batches, with exact epochs, from webdataset tar shards."""

from .data.audio import load_audio
from .data.collate import dict_collate
from .data.fit_image import fit_image
from .data.fit_video import fit_video
from .data.limits import set_limits
from .data.pad import dict_collate_and_pad
from .data.tar_samples import tar_samples
from .data.writer import write_shards
from .execution.indexed_shards import IndexedShards
from .execution.ranks import epoch_length, split_by_rank
from .execution.stage import bucket_batched, multigrid_batched, multiscale_batched
from .rules.aspect import AspectBuckets
from .rules.buckets import Buckets
from .rules.cost import quadratic_cost
from .rules.errors import SampleError, ShardError
from .rules.length import LengthBuckets
from .rules.multigrid import Multigrid
from .rules.multiscale import MultiScale
from .rules.planner import plan_epoch
from .rules.saved import load_buckets
from .rules.schedule import Schedule, Step
from .rules.shape import Shape, Sizes
from .rules.video import VideoBuckets
from .training.contact_sheet import contact_sheet
from .training.datamodule import DataModule
from .training.dry_run import plan_report
from .training.loader import WebLoader
from .training.sampler import PlannedBatchSampler
from .training.weights import loss_weight, scaled_lr

__all__ = [
    "AspectBuckets",
    "Buckets",
    "DataModule",
    "IndexedShards",
    "LengthBuckets",
    "MultiScale",
    "Multigrid",
    "PlannedBatchSampler",
    "SampleError",
    "Schedule",
    "Shape",
    "ShardError",
    "Sizes",
    "Step",
    "VideoBuckets",
    "WebLoader",
    "bucket_batched",
    "contact_sheet",
    "dict_collate",
    "dict_collate_and_pad",
    "epoch_length",
    "fit_image",
    "fit_video",
    "load_audio",
    "load_buckets",
    "loss_weight",
    "multigrid_batched",
    "multiscale_batched",
    "plan_epoch",
    "plan_report",
    "quadratic_cost",
    "scaled_lr",
    "set_limits",
    "split_by_rank",
    "tar_samples",
    "write_shards",
]
