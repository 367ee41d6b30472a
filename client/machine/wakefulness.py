"""Keeps the machine from sleeping, for the preference `keep_awake`. The screen may still lock."""

import logging
import threading


class Wakefulness:
    def __init__(self) -> None:
        self.problem: str | None = None
        self._release: threading.Event | None = None

    def keep(self, *, awake: bool) -> None:
        """It returns at once, since a desktop may be slow to answer."""
        if awake and self._release is None:
            self._release = threading.Event()
            threading.Thread(target=self._hold, args=(self._release,), daemon=True).start()
        elif not awake and self._release is not None:
            self._release.set()
            self._release = None

    def _hold(self, release: threading.Event) -> None:
        from wakepy import keep

        logging.getLogger("wakepy").setLevel(logging.CRITICAL)  # It logs each way that it tries.
        with keep.running(on_fail="pass") as mode:
            self.problem = None if mode.active else _UNAVAILABLE
            release.wait()


_UNAVAILABLE = (
    "keep_awake can't be applied, because no desktop took the request. On Linux it needs the "
    "per-user service, in a session of GNOME, KDE or the like."
)
