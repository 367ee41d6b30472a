"""Where the server keeps things: rows in SQL, files in a blob store."""

from pathlib import Path

from pydantic import BaseModel

from server_stub.storage.blobs import BlobStore, FolderStore
from server_stub.storage.database import Database
from workunits.errors import InputError


class Location(BaseModel, frozen=True):
    folder: Path
    database: str | None = None  # a PostgreSQL URL; None is SQLite, in the folder
    store: str | None = None  # an S3 URL; None is the folder


class Storage:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.database = Database(location.database, location.folder / "project.sqlite")
        self.blobs = _open_store(location)


def _open_store(location: Location) -> BlobStore:
    if location.store is None:
        return FolderStore(location.folder / "blobs")
    try:
        from server_stub.storage.s3 import S3Store
    except ImportError:
        raise InputError("--store needs boto3. Install mlcrunch with its `s3` extra.") from None
    return S3Store(location.store, location.folder / "cache")
