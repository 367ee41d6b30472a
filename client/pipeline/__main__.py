"""A pipeline: trains the units that the daemon hands it, one at a time, on one device.

python -m client.pipeline cpu|cuda PRIORITY [MAJOR MINOR]
"""

import logging
import os
import sys

from workunits import priority
from workunits.processes import die_with_parent


def main() -> None:
    die_with_parent()
    device, manners, *capability = sys.argv[1:]
    (priority.give_way if manners == "idle" else priority.be_nice)()
    # Only now, so that importing is done at the low priority too.
    from client.pipeline import protocol
    from client.pipeline.channel import Channel
    from client.pipeline.hardware import Card, Processor
    from client.pipeline.work import Workbench

    logging.basicConfig(format="%(message)s")
    channel, hardware = Channel(), Processor() if device == "cpu" else Card()
    if problem := hardware.problem(
        (int(capability[0]), int(capability[1])) if capability else None
    ):
        channel.send(protocol.DeviceUnusable(problem=problem))
        return
    workbench = Workbench(hardware, channel)
    while (command := channel.receive()) is not None:
        if isinstance(command, protocol.Train):  # A `Park` here has crossed its unit's end.
            channel.send(workbench.carry_out(command))


if __name__ == "__main__":
    main()
    if sys.argv[1] == "cpu":  # Unloading the libraries takes a second; a card needs it done.
        os._exit(0)
