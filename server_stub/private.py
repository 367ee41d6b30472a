"""The server that `mlcrunch train` starts: on any free loopback port, announced as one line."""

import dataclasses
import json
import sys
from pathlib import Path

from server_stub.serving import Address, serve
from workunits.errors import MlcrunchError
from workunits.processes import die_with_parent


def _announce(address: Address) -> None:
    print(json.dumps(dataclasses.asdict(address)), flush=True)


def main() -> None:
    die_with_parent()
    try:
        serve(Path(sys.argv[1]), "127.0.0.1", 0, _announce)
    except MlcrunchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
