"""A Trainer for transformers that takes batches as a stage made them."""

from ..core.extras import need

need("transformers", "huggingface")
need("accelerate", "huggingface")

from .trainer import ShardTrainer, ShardTrainerMixin  # noqa: E402

__all__ = ["ShardTrainer", "ShardTrainerMixin"]
