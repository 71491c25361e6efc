"""Passes over attention and its caches."""
