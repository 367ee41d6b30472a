"""A worker process, which `serve` starts and restarts."""

from server_stub.settings import Server, ServerSetup, start_logging
from server_stub.storage import Storage
from server_stub.worker.loop import work_for_ever
from workunits.system.processes import receive_task


def main() -> None:
    setup = receive_task(ServerSetup)
    start_logging()
    work_for_ever(Server(Storage(setup.location), setup.policy))


if __name__ == "__main__":
    main()
