"""The blob store: files in a folder, each named by its SHA-256 and never changed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from server_stub.errors import DamagedInTransitError, NotFoundError, TooLargeError
from workunits.files import DRAFT_SUFFIX, drafting


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, sha256: str) -> Path:
        """Where the blob can be read."""
        path = self._place(sha256)
        if not path.exists():
            raise NotFoundError(f"There is no blob {sha256}. Upload it first.")
        return path

    def put(self, sha256: str, chunks: Iterable[bytes], max_bytes: int) -> None:
        """Store a blob durably, provided that it has this hash."""
        path = self._place(sha256)
        path.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        with drafting(path) as draft, draft.open("wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > max_bytes:
                    raise TooLargeError(f"This upload may hold {max_bytes:,} bytes at most.")
            if digest.hexdigest() != sha256:
                raise DamagedInTransitError("The upload does not match its hash. Send it again.")

    def remove_drafts(self) -> None:
        for draft in self._folder.glob(f"*/.*{DRAFT_SUFFIX}"):
            draft.unlink(missing_ok=True)

    def _place(self, sha256: str) -> Path:
        return self._folder / sha256[:2] / sha256
