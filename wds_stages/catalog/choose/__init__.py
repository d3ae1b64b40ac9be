"""Sources that choose among the samples of another, or add to them."""
