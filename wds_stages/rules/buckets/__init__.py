"""Maps from a sample's size to the shape of its batch."""
