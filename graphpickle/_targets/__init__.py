"""Stable names for what a graph calls, and what a payload may name."""
