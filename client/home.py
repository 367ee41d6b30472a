"""Where the client keeps things. It writes nowhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from client.machine.identity import own_folder
from workunits.system.folders import USUAL_FOLDERS, cache_root, chosen_home

PREFERENCES_NAME = "app_config.yaml"


@dataclass(frozen=True)
class Home:
    preferences: Path
    shared: Path  # what all machines with this home share: the projects, and the volunteer's key
    state: Path  # this machine's own: its tokens, units, datasets, log, and what it has learned
    cache: Path  # for files that can be made again

    @classmethod
    def find(cls, preferences: Path | None = None) -> "Home":
        """Under `MLCRUNCH_HOME` if that is set, or else in the platform's usual folders."""
        root = chosen_home()
        usual = (root or USUAL_FOLDERS.user_config_path) / PREFERENCES_NAME
        shared = root or USUAL_FOLDERS.user_state_path
        return cls(preferences or usual, shared, own_folder(shared / "hosts"), cache_root())


@contextmanager
def changing(home: Home) -> Iterator[None]:
    """Hold this while changing a record that both commands and the daemon may write."""
    home.state.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(home.state / "controls.lock"):
        yield
