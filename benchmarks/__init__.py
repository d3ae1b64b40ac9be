"""Speed and quality, each measured beside its baseline: python -m benchmarks --help"""

import os

os.environ.setdefault("TQDM_DISABLE", "1")  # read when tqdm is imported
