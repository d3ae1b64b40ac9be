"""Layer 4: sizes, buckets, schedules and the epoch plan. NumPy only."""
