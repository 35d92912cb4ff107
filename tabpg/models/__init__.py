"""Models, their validation and their generators."""
