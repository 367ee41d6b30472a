"""Which engine trains a shape, and how many runs at once."""

from workunits.spec.shape import Shape

_MOST_RUNS = {"cpu": 32, "cuda": 256}  # beyond these, sharing overhead gains no more
_STACK_BYTES = 500_000_000


def stack_width(shape: Shape, device: str) -> int:
    run_floats = 3 * shape.batch_rows * shape.network.row_floats + 6 * shape.network.weight_count
    run_bytes = 4 * run_floats + 8 * shape.rows
    return max(1, min(_MOST_RUNS[device], _STACK_BYTES // run_bytes))
