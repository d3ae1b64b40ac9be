"""Which samples there are."""
