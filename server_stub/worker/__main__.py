"""The worker process, which `serve` starts and restarts."""

import logging
import sys
import time
from pathlib import Path

from server_stub.storage import Storage
from server_stub.worker.scorer import Scorer
from workunits.processes import die_with_parent

_POLL_SECONDS = 0.2


def main() -> None:
    die_with_parent()
    logging.basicConfig(format="%(asctime)s worker: %(message)s")
    scorer = Scorer(Storage(Path(sys.argv[1])))
    while True:
        if not scorer.score_some():
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
