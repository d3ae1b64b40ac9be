"""Bytes: URLs, tar, remote reads and caches."""
