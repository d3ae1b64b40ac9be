"""Runs a rule over a source that is known ahead."""
