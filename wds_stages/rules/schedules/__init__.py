"""Maps from a step to the shape and size of its batch."""
