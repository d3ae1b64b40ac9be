"""The table of a join: read from the user's files once, and then looked up by key."""
