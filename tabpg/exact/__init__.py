"""The truth: values, gradients, curvature and optimal control by verified linear solves."""
