"""Speed and quality, each measured beside its baseline: python -m benchmarks --help"""
