"""The parts of `train`: one compiled loop, and the stages that it is made of."""
