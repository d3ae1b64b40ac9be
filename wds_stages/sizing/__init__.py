"""Turns `size=` into declared axes, and cuts and checks their fields."""
