"""A worker process, which `serve` starts and restarts."""

import logging
import sys

from server_stub.settings import Orders, Server
from server_stub.storage import Storage
from server_stub.worker.loop import work_for_ever
from workunits.processes import die_with_parent


def main() -> None:
    die_with_parent()
    logging.basicConfig(format="%(asctime)s worker: %(message)s")
    orders = Orders.model_validate_json(sys.stdin.readline())
    work_for_ever(Server(Storage(orders.location), orders.policy))


if __name__ == "__main__":
    main()
