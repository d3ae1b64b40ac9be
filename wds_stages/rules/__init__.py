"""Which samples may share a batch."""
