"""Policies, and the projection of weighted steps onto their parameters."""
