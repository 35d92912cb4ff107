"""The sampler: walk, weigh, project, accumulate."""
