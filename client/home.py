"""Where the client keeps things. It writes nowhere else."""

from dataclasses import dataclass
from pathlib import Path

from workunits.folders import USUAL_FOLDERS, cache_root, chosen_home

PREFERENCES_NAME = "app_config.yaml"


@dataclass(frozen=True)
class Home:
    preferences: Path
    state: Path  # membership, units and what was learned
    cache: Path  # what can be fetched or worked out again

    @classmethod
    def find(cls, preferences: Path | None = None) -> "Home":
        """Under `MLCRUNCH_HOME` if that is set, or else in the platform's usual folders."""
        root = chosen_home()
        usual = (root or USUAL_FOLDERS.user_config_path) / PREFERENCES_NAME
        return cls(preferences or usual, root or USUAL_FOLDERS.user_state_path, cache_root())
