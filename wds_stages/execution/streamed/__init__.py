"""Runs a rule over any iterable."""
