"""The server's child processes, which alone parse uploaded HDF5 and run networks."""
