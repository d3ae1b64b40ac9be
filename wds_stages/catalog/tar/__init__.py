"""Indexes of tar shards, and reading samples by them."""
