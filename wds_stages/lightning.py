"""The data module for Lightning."""

from __future__ import annotations

from typing import Any

from .core.extras import need
from .training.datamodule import DataModule
from .training.planned_progress import PlannedProgress

need("lightning", "lightning")

from lightning.pytorch import LightningDataModule  # noqa: E402

__all__ = ["ShardDataModule"]


class ShardDataModule(DataModule, LightningDataModule):
    """`ws.DataModule` for a Lightning Trainer, with the same arguments.

    A checkpoint from the middle of an epoch resumes to the same batches, on the same world size and batch
    size. One from an epoch's end resumes on any.

        trainer.fit(model, datamodule=ShardDataModule(train, val, global_batch_size=256, num_workers=8))
    """

    def __init__(self, *builders: Any, **options: Any) -> None:
        LightningDataModule.__init__(self)
        DataModule.__init__(self, *builders, **options)

    def prepare_data(self) -> None:
        """Lightning calls this once on each node, and makes the other ranks wait."""
        self._build_indexes()

    def setup(self, stage: str | None = None) -> None:
        super().setup(getattr(stage, "value", stage))

    def train_dataloader(self) -> Any:
        loader = super().train_dataloader()
        if isinstance(progress := getattr(loader, "progress", None), PlannedProgress):
            progress.resizable = False
        return loader

    def val_dataloader(self) -> Any:
        # Lightning asks even when there is no validation data, and reads an empty list as none.
        return super().val_dataloader() if "val" in self._builders else []

    def teardown(self, stage: str) -> None:
        """The next Trainer may have other ranks, and starts at its own epoch."""
        self._datasets, self._loaders = {}, {}

    def _place(self) -> tuple[int, int]:
        return super()._place() if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)
