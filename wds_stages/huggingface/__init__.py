"""A Trainer for transformers that takes batches as a stage made them, and the same inputs for a loop of your own."""

from ..core.extras import need

need("transformers", "huggingface", at_least="4.56.2")
need("accelerate", "huggingface")

from .inputs import model_inputs  # noqa: E402
from .trainer import ShardTrainer, ShardTrainerMixin  # noqa: E402

__all__ = ["ShardTrainer", "ShardTrainerMixin", "model_inputs"]
