"""Layer 3: tar reading, the index, size probes, media transforms and collation."""
