"""Checks of a user's own code."""
