"""The child process of `mlcrunch doctor`, which checks or times one device.

python -m client.doctor check|mlcrunch|stock WORKLOAD CARD
"""

import itertools
import logging
import sys
import time
from collections.abc import Iterator

from client.doctor import workloads
from client.doctor.findings import Check
from client.pipeline.protocol import Card
from workunits.devices import Device, DeviceError, open_first
from workunits.engines.host import batch_order
from workunits.formats.state import Floats
from workunits.spec.shape import Shape
from workunits.system.processes import die_with_parent, send_reply
from workunits.training import choice
from workunits.training.trial import random_rows
from workunits.training.trial_results import forget_failures, run_trial


def check(device: Device) -> Iterator[Check]:
    for name, shape in workloads.CHECKS.items():
        for method in choice.candidates(shape, device):
            result = run_trial(choice.trial_of(shape, method, device))
            speedup = result.speedup or None
            yield Check(engine=str(method), network=name, problem=result.problem, speedup=speedup)
    if device.kernel_problem:
        yield Check(engine="fused-gpu", network="any", problem=device.kernel_problem)
    if device.gpu is not None:
        from workunits.engines.fused_gpu.checksums import differing

        same_bits = not differing(device.address)
        yield Check(engine="fused-gpu", network="checksums", same_bits=same_bits)


def _stock_stretches(shape: Shape, torch_device: str) -> Iterator[Floats]:
    from client.doctor import stock
    from workunits.engines import torch_common

    torch_common.prepare_process(torch_device)
    advance = stock.start(shape, random_rows(shape), workloads.LR, torch_device)
    order = batch_order(shape, 0, 0)[None, : workloads.stretch_steps(shape) * shape.batch_size]
    return map(advance, itertools.repeat(order))


def run_windows(device: Device, who: str, shape: Shape) -> None:
    """For each end time on standard input, train until then and print the steps a second."""
    if who == "mlcrunch":
        stack = workloads.start_stack(choice.choose(shape, device), shape)
        stretches = workloads.stretches(stack, shape, random_rows(shape))
    elif device.torch_device is not None:
        stretches = _stock_stretches(shape, device.torch_device)
    else:
        return
    for _ in range(5 if device.torch_device == "cuda" else 1):
        next(stretches)
    print("ready", flush=True)
    for line in sys.stdin:
        began, taken = time.time(), 0
        while not taken or time.time() < float(line):
            taken += next(stretches).size
        print(taken / (time.time() - began), flush=True)


def main() -> None:
    die_with_parent()
    logging.disable()
    task, workload, card = sys.argv[1], sys.argv[2], Card.model_validate_json(sys.argv[3])
    try:
        device = open_first(list(card.addresses), *card.capability)
        if task != "check":
            run_windows(device, task, workloads.WORKLOADS[workload])
            return
        for found in check(device):
            send_reply(found)
        forget_failures()
    except DeviceError as error:
        if task == "check":
            send_reply(Check(engine="any", problem=str(error)))


if __name__ == "__main__":
    main()
