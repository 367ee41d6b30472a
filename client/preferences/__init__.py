"""The volunteer's preference file."""

from pathlib import Path

from client.preferences.schema import Preferences
from workunits.formats.yaml_file import read_yaml
from workunits.spec.schema import parse


def read_preferences(path: Path) -> Preferences:
    """A file that isn't there means the defaults."""
    if not path.exists():
        return Preferences()
    document = read_yaml(path)
    with document.locating():
        return parse(Preferences, document.value)
