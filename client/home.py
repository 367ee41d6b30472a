"""Where the client keeps things. It writes nowhere else."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

PREFERENCES_NAME = "app_config.yaml"


@dataclass(frozen=True)
class Home:
    preferences: Path
    state: Path  # membership, units and what was learned
    cache: Path  # what can be fetched or worked out again

    @classmethod
    def find(cls, preferences: Path | None = None) -> "Home":
        """Under `MLCRUNCH_HOME` if that is set, or else in the platform's usual folders."""
        if given := os.environ.get("MLCRUNCH_HOME"):
            root = Path(given).expanduser().absolute()
            return cls(preferences or root / PREFERENCES_NAME, root, root / "cache")
        folders = platformdirs.PlatformDirs("mlcrunch", appauthor=False)
        preferences = preferences or folders.user_config_path / PREFERENCES_NAME
        return cls(preferences, folders.user_state_path, folders.user_cache_path)
