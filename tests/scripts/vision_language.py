"""Runs the vision-language example, and logs the keys that each rank trains on. FATAL_STEP kills rank 1."""

import os
import runpy
import signal
import sys
from itertools import compress
from pathlib import Path

from wds_stages.huggingface import ShardTrainer

EXAMPLES = Path(__file__).parents[2] / "examples"
step = ShardTrainer.training_step


def logged(self, model, batch, *args, **kwargs):
    done, self.state.save_steps = self.state.global_step, 3
    self.args.save_strategy = "steps"
    if str(done) == os.environ.get("FATAL_STEP") and self.args.process_index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with open(f"keys-{self.args.world_size}-{self.args.process_index}", "a") as log:
        print(done, *compress(batch["__key__"], batch["__real__"]), file=log)
    return step(self, model, batch, *args, **kwargs)


ShardTrainer.training_step = logged
sys.path.insert(0, str(EXAMPLES))
runpy.run_path(str(EXAMPLES / "train_vision_language.py"), run_name="__main__")
