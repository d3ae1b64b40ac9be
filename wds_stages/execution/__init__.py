"""Runs a rule over samples."""
