"""Shapes, cost, seeds, errors, checks and limits: what every other layer may use."""
