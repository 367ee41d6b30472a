"""A pipeline: trains the units that the daemon hands it, one at a time, on one device."""

import logging
import sys

from client.pipeline import protocol
from client.pipeline.channel import Channel
from client.pipeline.work import Workbench
from workunits.engines.torch_common import prepare_process
from workunits.processes import die_with_parent


def main() -> None:
    die_with_parent()
    logging.basicConfig(format="%(asctime)s pipeline %(process)d: %(message)s")
    device, channel = sys.argv[1], Channel()
    try:
        prepare_process(device)
    except (AssertionError, RuntimeError) as error:  # A CPU build of torch raises the first.
        problem = f"torch can't compute on it ({error}). Install a CUDA build of torch."
        channel.send(protocol.DeviceUnusable(problem=problem))
        return
    workbench = Workbench(device, channel)
    while (command := channel.receive()) is not None:
        if isinstance(command, protocol.Train):  # A `Park` here has crossed its unit's end.
            channel.send(workbench.train(command))


if __name__ == "__main__":
    main()
