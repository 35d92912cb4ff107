import gc

import matplotlib

matplotlib.use("agg")

# As in the command: compiling and drawing make millions of objects, and few of them are garbage.
gc.set_threshold(200_000)
