"""Layer 2: the stages, and the two ways of running them."""
