"""A blob store in an S3 bucket, with a local cache of recently used blobs."""

import errno
import functools
import io
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from pydantic import BaseModel

from server_stub.storage.blobs import BlobStore, DamagedBlobError, missing
from workunits.errors import InputError, UnavailableError
from workunits.system.files import publish, sha256_of
from workunits.wire.address import split_site
from workunits.wire.transport import RefusedError, Transport

log = logging.getLogger(__name__)

_CONFIG = Config(signature_version="s3v4", connect_timeout=5, retries={"mode": "standard"})
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn")
_SIGNED_SECONDS = 600
_CACHED_SECONDS = 600  # since a local copy was last used
_PROBE_NAME = ".probe"


class _Probe(BaseModel):
    """A small object that a starting server stores, and then downloads as a host would."""

    mlcrunch: bool


class S3Store(BlobStore):
    """The endpoint and credentials come from boto3's usual variables and files."""

    def __init__(self, url: str, cache: Path) -> None:
        super().__init__(cache)
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.netloc:
            raise InputError(f"'{url}' is not a store. Write it as s3://BUCKET/PREFIX.")
        self._bucket, self._prefix = parts.netloc, f"{parts.path.strip('/')}/".lstrip("/")
        self._client, self._evicted_at = boto3.client("s3", config=_CONFIG), 0.0
        impatient = Config(connect_timeout=2, read_timeout=3, retries={"total_max_attempts": 1})
        self._prober = boto3.client("s3", config=_CONFIG.merge(impatient))

    def require_available(self) -> None:
        with _as_os_errors():
            self._prober.head_bucket(Bucket=self._bucket)

    def check(self) -> None:
        try:
            with _as_os_errors():
                self._client.head_bucket(Bucket=self._bucket)
        except OSError as error:
            raise InputError(
                f"The bucket {self._bucket} can't be used: {error.strerror}. Create it, and check "
                "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None

    def put_to_use(self) -> None:
        super().put_to_use()
        content = io.BytesIO(_Probe(mlcrunch=True).model_dump_json().encode())
        try:
            with _as_os_errors():
                self._client.upload_fileobj(content, self._bucket, self._prefix + _PROBE_NAME)
        except OSError as error:
            raise InputError(
                f"The bucket {self._bucket} refuses an upload: {error.strerror}. Check that the "
                "key may write there. A store other than AWS's may need "
                "AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
            ) from None
        self._check_signed_download()

    def _check_signed_download(self) -> None:
        """boto3 follows redirects to the right region, so its own calls prove nothing of these."""
        site, path = split_site(self.signed_url(_PROBE_NAME))
        try:
            with closing(Transport(site, patience_seconds=0, reply_bytes=1000)) as transport:
                transport.call("GET", path, _Probe)
        except RefusedError as refusal:
            raise InputError(
                f"Hosts could not download from the bucket {self._bucket}: {site} answers a signed "
                f"address with status {refusal.status}. Set AWS_DEFAULT_REGION to the bucket's "
                "region, and check AWS_ENDPOINT_URL and that the key may read there."
            ) from None
        except UnavailableError as error:  # Hosts may have a proxy or an authority that we lack.
            log.warning("Hosts may be unable to download from the bucket. %s", error)

    @functools.cached_property
    def _signer(self) -> Any:
        """A client for the bucket's own region and host name, since a host can't sign again."""
        with _as_os_errors():
            headers = self._client.head_bucket(Bucket=self._bucket)["ResponseMetadata"][
                "HTTPHeaders"
            ]
        region, options = (
            headers.get("x-amz-bucket-region"),
            dict(self._client.meta.config.s3 or {}),
        )
        on_aws = urlsplit(self._client.meta.endpoint_url).netloc.endswith(_AWS_DOMAINS)
        if on_aws and options.get("addressing_style") != "path":
            # Otherwise boto3 signs for the global host name, which newer regions don't answer at.
            options["addressing_style"] = "virtual"
        config = _CONFIG.merge(Config(s3=options))
        # Requests' threads may get here together, and they can't share boto3's default session.
        return boto3.Session().client("s3", region_name=region and region.lower(), config=config)

    def path(self, sha256: str) -> Path:
        if not (path := self._folder / sha256).exists():
            with self.draft() as draft:
                self._download(sha256, draft)
                if sha256_of(draft) != sha256:
                    raise DamagedBlobError(
                        errno.EIO, f"blob {sha256} arrived damaged from the store"
                    )
                publish(draft, path)
        path.touch()
        self._evict_unused()
        return path

    def _download(self, sha256: str, target: Path) -> None:
        with _as_os_errors(), target.open("wb") as file:
            try:
                self._client.download_fileobj(self._bucket, self._prefix + sha256, file)
            except ClientError as error:
                if error.response["Error"]["Code"] not in ("404", "NoSuchKey"):
                    raise
                self.require_available()  # A gateway whose store is down may answer 404 too.
                raise missing(sha256) from None

    def keep(self, sha256: str, draft: Path) -> None:
        with _as_os_errors():
            self._client.upload_file(str(draft), self._bucket, self._prefix + sha256)
        publish(draft, self._folder / sha256)
        self._evict_unused()

    def signed_url(self, sha256: str) -> str:
        where = {"Bucket": self._bucket, "Key": self._prefix + sha256}
        return str(self._signer.generate_presigned_url("get_object", where, _SIGNED_SECONDS))

    def listing(self) -> Iterator[tuple[str, int, float]]:
        pages = self._client.get_paginator("list_objects_v2")
        with _as_os_errors():
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/"):
                for item in page.get("Contents", []):
                    if len(name := item["Key"].removeprefix(self._prefix)) == 64:
                        yield name, item["Size"], item["LastModified"].timestamp()

    def remove(self, sha256: str) -> None:
        with _as_os_errors():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + sha256)
        (self._folder / sha256).unlink(missing_ok=True)

    def _evict_unused(self) -> None:
        if time.monotonic() - self._evicted_at > _CACHED_SECONDS / 10:
            self._evicted_at = time.monotonic()
            for path in self._folder.glob("[0-9a-f]*"):
                with suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > _CACHED_SECONDS:
                        path.unlink()


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Raise the store's errors as `OSError`, so that the request gets a 503 and is retried."""
    try:
        yield
    except (BotoCoreError, Boto3Error, ClientError) as error:
        raise OSError(errno.EIO, str(error)) from None
