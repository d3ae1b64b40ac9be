"""Counts to steps, steps to ranks, and blocks."""
