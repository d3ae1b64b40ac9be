"""One sample's size and content."""
