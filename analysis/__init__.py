"""Studies and benchmarks, on tabpg's public interface."""

import sys
from pathlib import Path

# A study that is run as a script sees this folder, so `import _study` is made to work here too.
sys.path.append(str(Path(__file__).parent))
