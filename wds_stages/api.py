"""The public names, which are used as `wds_stages.NAME`."""

from importlib import import_module as _import_module

from .compat.names import allow_old_names
from .core.cost import quadratic_cost
from .core.errors import SampleError, ShardError
from .core.limits import set_limits
from .core.shape import Shape, Sizes, Step
from .execution import stock as _stock
from .execution.planned.indexed_shards import IndexedShards
from .execution.planned.mix import mix
from .execution.ranks import epoch_length, split_by_rank
from .execution.stages import batched, bucket_batched, multigrid_batched, multiscale_batched, pack_batched
from .media.audio.transform import load_audio
from .media.collate import dict_collate
from .media.collate.packed import pack_collate
from .media.collate.pad import dict_collate_and_pad
from .media.collate.patches import patch_collate
from .media.image.transform import fit_image
from .media.needs import chain
from .media.video.transform import fit_video
from .rules.arrange import Groups, Quota, Same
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
from .sizing.declared import Count, Seconds
from .storage.opener import teach_webdataset
from .storage.samples import tar_samples
from .training.contact_sheet import contact_sheet
from .training.datamodule import DataModule
from .training.dry_run import plan_report
from .training.loader import WebLoader
from .training.sampler import PlannedBatchSampler
from .training.weights import loss_weight, scaled_lr
from .writer.results import Writer
from .writer.shards import write_shards

__all__ = [
    "AspectBuckets",
    "Buckets",
    "Count",
    "DataModule",
    "ExactBuckets",
    "Groups",
    "IndexedShards",
    "LengthBuckets",
    "MultiScale",
    "Multigrid",
    "PatchGrid",
    "PlannedBatchSampler",
    "Progressive",
    "Quota",
    "Same",
    "SampleError",
    "Schedule",
    "Seconds",
    "Shape",
    "ShardError",
    "Sizes",
    "Step",
    "VideoBuckets",
    "WebLoader",
    "Writer",
    "batched",
    "bucket_batched",
    "chain",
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

# Pickles name these by their module, which must outlast any move of the code.
for _name in __all__:
    globals()[_name].__module__ = "wds_stages"
allow_old_names(globals())
teach_webdataset()
_stock.ON_FIT.append(lambda loop: _import_module(".lightning", __package__).join_fit(loop))
