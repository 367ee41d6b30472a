"""Build a random search in Python, let successive halving prune it, and use the best network.

export MLCRUNCH_SERVER=... MLCRUNCH_TOKEN=...
python examples/search.py
"""

import os

import torch

import mlcrunch

project = mlcrunch.Project(os.environ["MLCRUNCH_SERVER"], os.environ["MLCRUNCH_TOKEN"])
sweep = project.submit(
    {
        "name": "remember",
        "task": "regression",
        "data": {"train": {"latch": "direct", "sequences": 512, "length": 32}},
        "model": [{"gru": "$size"}, {"linear": "output"}],
        "training": {"lr": "$lr", "epochs": 27, "schedule": "cosine"},
        "parameters": {
            "size": {"values": [4, 8, 16]},
            "lr": {"min": 1e-4, "max": 1e-1, "scale": "log"},
        },
        "samples": 54,
        "halving": {"factor": 3},
    }
)
sweep.wait()
best = sweep.best()
print(f"{best.parameters} reached {best.val_loss:.2g}.")

steps = torch.zeros(1, 4, 9)
steps[0, 0, [0, 8]] = 1  # Store a 1 in the first latch,
steps[0, 1:, 5] = 1  # and then 0s in another.
print("It remembers:", best.load_model()(steps)[0, :, 0].detach().round().tolist())
