"""The server that `mlcrunch train` starts: on any free loopback port, announced as one line."""

import dataclasses
import json
import sys
from pathlib import Path

from server_stub.serving import Announcement, Listening, serve
from server_stub.settings import Policy
from server_stub.storage import Location
from workunits.errors import MlcrunchError
from workunits.processes import die_with_parent


def _announce(announcement: Announcement) -> None:
    print(json.dumps(dataclasses.asdict(announcement)), flush=True)


def main() -> None:
    die_with_parent()
    try:
        serve(Location(folder=Path(sys.argv[1])), Listening(), _announce, Policy(), trusting=True)
    except MlcrunchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
