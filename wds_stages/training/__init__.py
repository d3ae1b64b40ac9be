"""What a training loop holds: the loader, data modules and loss weights."""
