"""The files: gateways to HDF5 and YAML, and the versioned formats built on them."""
