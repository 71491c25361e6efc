"""Passes over a graph as a whole: its names, its shapes, and where it is cut and joined."""
