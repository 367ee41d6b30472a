"""What a run is: layers, shapes, sweeps, keys and random numbers."""
