"""Where the server keeps things: rows in SQL, files in a blob store."""

from pathlib import Path

from server_stub.storage.blobs import BlobStore
from server_stub.storage.database import Database


class Storage:
    def __init__(self, folder: Path) -> None:
        self.database = Database(folder / "project.sqlite")
        self.blobs = BlobStore(folder / "blobs")
