"""Submit a sweep file, wait for it, and save the results.

export MLCRUNCH_SERVER=... MLCRUNCH_TOKEN=...
python examples/submit.py examples/latch.yaml out
"""

import os
import sys

import mlcrunch

project = mlcrunch.Project(os.environ["MLCRUNCH_SERVER"], os.environ["MLCRUNCH_TOKEN"])
sweep = project.submit(sys.argv[1])
sweep.wait()
sweep.download(sys.argv[2])
print(f"The best run is {sweep.best().run}, with a validation loss of {sweep.best().val_loss:.3g}.")
