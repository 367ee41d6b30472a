"""What tells this machine from others that share its home folder, or were cloned from its disk."""

import hashlib
import socket
import sys
import uuid
from contextlib import suppress
from pathlib import Path


def machine_key() -> str:
    """A clone may share the id and the name, but not the network cards."""
    parts = [socket.gethostname(), _text(Path("/etc/machine-id")), *_built_in_addresses()]
    if sys.platform == "darwin":  # Its name changes with the network.
        parts = [str(uuid.getnode())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _built_in_addresses() -> list[str]:
    """Docks, phones, Wi-Fi and virtual interfaces come and go, or change their addresses."""
    return sorted(
        _text(card / "address")
        for card in Path("/sys/class/net").glob("*")
        if (card / "device").exists()
        and "usb" not in str(card.resolve())
        and not (card / "wireless").exists()
        and _text(card / "addr_assign_type") == "0"
    )[:1]


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
