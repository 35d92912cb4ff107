"""Studies and benchmarks, on tabpg's public interface."""
