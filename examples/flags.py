"""The command line that the training examples share."""

import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--stop", type=int, default=-1, help="save a checkpoint and stop after so many optimizer steps")
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
