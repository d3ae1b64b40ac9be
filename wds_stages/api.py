"""The public names, which are used as `wds_stages.NAME`."""

from .core.cost import quadratic_cost
from .core.errors import SampleError, ShardError
from .core.limits import set_limits
from .core.shape import Shape, Sizes
from .core.step import Step
from .execution.packs import pack_batched
from .execution.planned.indexed_shards import IndexedShards
from .execution.planned.mix import mix
from .execution.ranks import epoch_length, split_by_rank
from .execution.stage import batched, bucket_batched, multigrid_batched, multiscale_batched
from .media.audio.load import load_audio
from .media.collate import dict_collate
from .media.image.fit import fit_image
from .media.packed import pack_collate
from .media.pad import dict_collate_and_pad
from .media.patches import patch_collate
from .media.video.fit import fit_video
from .rules.buckets.aspect import AspectBuckets
from .rules.buckets.assign import Buckets
from .rules.buckets.exact import ExactBuckets
from .rules.buckets.length import LengthBuckets
from .rules.buckets.saved import load_buckets
from .rules.buckets.video import VideoBuckets
from .rules.patch_grid import PatchGrid
from .rules.plan_epoch import plan_epoch
from .rules.schedules.multigrid import Multigrid
from .rules.schedules.multiscale import MultiScale
from .rules.schedules.progressive import Progressive
from .rules.schedules.schedule import Schedule
from .storage.tar_samples import tar_samples
from .training.contact_sheet import contact_sheet
from .training.datamodule import DataModule
from .training.dry_run import plan_report
from .training.loader import WebLoader
from .training.sampler import PlannedBatchSampler
from .training.weights import loss_weight, scaled_lr
from .writer.shards import write_shards

__all__ = [
    "AspectBuckets",
    "Buckets",
    "DataModule",
    "ExactBuckets",
    "IndexedShards",
    "LengthBuckets",
    "MultiScale",
    "Multigrid",
    "PatchGrid",
    "PlannedBatchSampler",
    "Progressive",
    "SampleError",
    "Schedule",
    "Shape",
    "ShardError",
    "Sizes",
    "Step",
    "VideoBuckets",
    "WebLoader",
    "batched",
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
    "mix",
    "multigrid_batched",
    "multiscale_batched",
    "pack_batched",
    "pack_collate",
    "patch_collate",
    "plan_epoch",
    "plan_report",
    "quadratic_cost",
    "scaled_lr",
    "set_limits",
    "split_by_rank",
    "tar_samples",
    "write_shards",
]
