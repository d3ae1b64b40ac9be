"""Layer 1: the command line."""
