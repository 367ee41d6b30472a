"""The doctor's child, which has one device to itself.

python -m client.doctor cpu|cuda check [MAJOR MINOR]
python -m client.doctor cpu|cuda mlcrunch|stock WORKLOAD
"""

import itertools
import logging
import sys
import time
from collections.abc import Iterator

import numpy as np

from client.doctor.findings import Check
from client.pipeline.hardware import Card, Processor
from workunits.processes import die_with_parent
from workunits.training import choice, workloads
from workunits.training.cohort import batch_order
from workunits.training.trial import random_rows
from workunits.training.verdicts import hold_trial


def check(hardware: Processor, capability: tuple[int, int] | None) -> Iterator[Check]:
    if problem := hardware.problem(capability):
        yield Check(engine="any", problem=problem)
        return
    for name, shape in workloads.CHECKS.items():
        for method in choice.candidates(shape, hardware.device):
            verdict = hold_trial(choice.trial_of(shape, method))
            speedup = verdict.speedup or None
            yield Check(engine=str(method), network=name, problem=verdict.problem, speedup=speedup)


def run_windows(hardware: Processor, who: str, workload: str) -> None:
    """For each end time that it is given, train until then and say how fast that went."""
    shape, device = workloads.WORKLOADS[workload], hardware.device
    rows, steps = random_rows(shape), workloads.stretch_steps(shape)
    if who == "stock":
        from workunits.engines import stock, torch_common

        torch_common.prepare_process(device)
        width, advance = 1, stock.start(shape, rows, workloads.LR, device)
    else:
        method = choice.choose(shape, device, device_name=hardware.name())
        width, stack, at = (
            method.width,
            workloads.start_stack(method, shape),
            itertools.count(0, steps),
        )
        advance = lambda order: stack.advance(rows, order, next(at))  # noqa: E731
    order = np.stack([batch_order(shape, n, 0)[: steps * shape.batch_size] for n in range(width)])
    for _ in range(1 if device == "cpu" else 5):
        advance(order)
    print("ready", flush=True)
    for line in sys.stdin:
        began, taken = time.time(), 0
        while not taken or time.time() < float(line):
            taken += advance(order).size
        print(taken / (time.time() - began), flush=True)


def main() -> None:
    die_with_parent()
    logging.disable()
    device, task, *rest = sys.argv[1:]
    hardware = Processor() if device == "cpu" else Card()
    if task != "check":
        run_windows(hardware, task, rest[0])
        return
    for found in check(hardware, (int(rest[0]), int(rest[1])) if rest else None):
        print(found.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
