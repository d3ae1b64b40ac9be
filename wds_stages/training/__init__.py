"""Layer 1: loaders, samplers and data modules."""
