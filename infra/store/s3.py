"""S3, or anything that speaks it, as the store."""

import base64
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
)
from urllib3.exceptions import HTTPError

from inkmill.infra.errors import Misconfigured
from inkmill.infra.store import LINK_ROUTE, PIECE_BYTES, StoreAway, Stored
from inkmill.infra.store.links import LinkSigner
from inkmill.infra.store.s3_links import LinkPresigner

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)

_CONFIG = Config(
    signature_version="s3v4",
    connect_timeout=3,
    read_timeout=10,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=32,
    # Over https, the default checksum trailer breaks many S3-compatible servers.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_ONE_PART_AT_A_TIME = TransferConfig(use_threads=False)


class S3Store:
    """Keeps files in one bucket, and signs the links that clients download them by."""

    def __init__(
        self, bucket: str, prefix: str, api_signer: LinkSigner, url_seconds: int, public_url: str | None
    ) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix.strip('/')}/" if prefix.strip("/") else ""
        self._api_signer = api_signer
        self._url_seconds = url_seconds
        self._public_url = public_url
        self._region_is_checked = False
        self._refreshing = threading.Lock()
        try:
            self._use_region(os.environ.get("AWS_REGION") or None)  # botocore reads only AWS_DEFAULT_REGION.
        except (BotoCoreError, ValueError) as error:
            raise Misconfigured(f"Cannot use the store at --store. {error}") from None

    def bind(self, installation_id: str) -> None:
        pass  # A bucket cannot be unmounted.

    def refresh(self) -> None:
        with self._refreshing, _outages():
            if not self._region_is_checked:
                region = self._bucket_region()
                if region and region != self._client.meta.region_name:
                    self._use_region(region)
                self._region_is_checked = True
            self._presigner.refresh()

    def put(self, key: str, data: bytes, content_type: str) -> None:
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        with _outages():
            self._client.put_object(
                Bucket=self._bucket,
                Key=self.full_key(key),
                Body=data,
                ContentType=content_type,
                ContentMD5=md5,
                CacheControl="no-cache",  # A CDN may keep a copy, but must ask whether it still stands.
            )

    def put_stream(self, key: str, source: BinaryIO) -> None:
        with _outages():
            self._client.upload_fileobj(source, self._bucket, self.full_key(key), Config=_ONE_PART_AT_A_TIME)

    def abort_streams(self, folder: str, is_unwanted: Callable[[str], bool]) -> None:
        pages = self._client.get_paginator("list_multipart_uploads")
        with _outages():
            try:
                for page in pages.paginate(Bucket=self._bucket, Prefix=self.full_key(folder)):
                    for upload in page.get("Uploads", []):
                        if is_unwanted(upload["Key"].removeprefix(self._prefix)):
                            self._abort(upload["Key"], upload["UploadId"])
            except ClientError as error:
                # A refusal must not keep the rest of a key from being erased. Each sweep tries again.
                log.warning("Unfinished uploads cannot be removed", extra={"cause": str(error)})

    def get(self, key: str) -> bytes | None:
        with _outages():
            try:
                return self._client.get_object(Bucket=self._bucket, Key=self.full_key(key))["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None

    def pieces(self, key: str) -> Generator[bytes, None, None]:
        with _outages(), suppress(self._client.exceptions.NoSuchKey):
            body = self._client.get_object(Bucket=self._bucket, Key=self.full_key(key))["Body"]
            with closing(body):
                yield from body.iter_chunks(PIECE_BYTES)

    def get_start(self, key: str, count: int) -> bytes | None:
        with _outages():
            try:
                reply = self._client.get_object(
                    Bucket=self._bucket, Key=self.full_key(key), Range=f"bytes=0-{count - 1}"
                )
                return reply["Body"].read()
            except ClientError as error:
                if error.response["Error"]["Code"] not in ("NoSuchKey", "InvalidRange"):  # or it is empty
                    raise
                return None

    def exists(self, key: str) -> bool:
        with _outages():
            try:
                self._client.head_object(Bucket=self._bucket, Key=self.full_key(key))
            except ClientError as error:
                if not _is_missing_key(error):
                    raise
                return False
        return True

    def check_room(self, size: int) -> None:
        pass  # A bucket does not fill up.

    def check_name(self, key: str) -> None:
        pass  # A bucket has no folders.

    def move(self, source: str, target: str) -> bool:
        with _outages():
            try:
                self._client.copy_object(
                    Bucket=self._bucket,
                    Key=self.full_key(target),
                    CopySource={"Bucket": self._bucket, "Key": self.full_key(source)},
                )
            except ClientError as error:
                # Servers disagree about the error for a missing source.
                if _is_missing_key(error) or not self.exists(source):
                    return False
                raise
        self.delete([source])
        return True

    def delete(self, keys: Sequence[str]) -> None:
        # One at a time: the bulk call needs a checksum that servers disagree about, and a job has few files.
        refusal = None
        with _outages():
            for key in keys:
                try:
                    self._client.delete_object(Bucket=self._bucket, Key=self.full_key(key))
                except ClientError as error:
                    if not _is_missing_key(error):  # Google answers 404 where AWS answers 204.
                        refusal = error
            if refusal:
                raise refusal

    def scan(self, folder: str, after: str = "") -> Iterator[Stored]:
        pages = self._client.get_paginator("list_objects_v2")
        start: dict[str, Any] = {"StartAfter": self.full_key(after)} if after else {}
        with _outages():
            for page in pages.paginate(Bucket=self._bucket, Prefix=self.full_key(folder), **start):
                for found in page.get("Contents", []):
                    key = found["Key"].removeprefix(self._prefix)
                    yield Stored(key, found["LastModified"].timestamp(), found["Size"])

    def full_key(self, key: str) -> str:
        return self._prefix + key

    def link(self, key: str, api_url: str) -> str:
        with _outages():
            direct = self._presigner.link(self._bucket, self.full_key(key))
        return direct or f"{api_url}{LINK_ROUTE}{quote(key)}?{self._api_signer.query(key)}"

    def _abort(self, full_key: str, upload_id: str) -> None:
        with suppress(self._client.exceptions.NoSuchUpload):
            self._client.abort_multipart_upload(Bucket=self._bucket, Key=full_key, UploadId=upload_id)

    def _use_region(self, region: str | None) -> None:
        client = _connect(None, region, boto3.Session())
        client.meta.events.register("before-sign.s3.PutObject", _send_at_once)
        self._client = client
        # The host is part of what is signed, so links need a client that has the public one.
        self._presigner = LinkPresigner(partial(_connect, self._public_url, region), self._url_seconds)

    def _bucket_region(self) -> str | None:
        """botocore follows a bucket to its region for each request, but cannot do so for a link."""
        try:
            headers = self._client.head_bucket(Bucket=self._bucket)["ResponseMetadata"]["HTTPHeaders"]
        except ClientError as error:  # A refusal names the region too.
            if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                raise
            headers = error.response["ResponseMetadata"]["HTTPHeaders"]
        return headers.get("x-amz-bucket-region")


def _connect(
    endpoint_url: str | None,
    region: str | None,
    session: boto3.Session,
    credentials: ReadOnlyCredentials | None = None,
) -> "S3Client":
    options: dict[str, Any] = {"endpoint_url": endpoint_url, "region_name": region}
    if credentials:
        options["aws_access_key_id"] = credentials.access_key
        options["aws_secret_access_key"] = credentials.secret_key
        options["aws_session_token"] = credentials.token
    client = session.client("s3", config=_CONFIG, **options)
    # Other servers seldom have a DNS name for each bucket, unless the AWS config file says that they do.
    chosen = (getattr(client.meta.config, "s3", None) or {}).get("addressing_style")
    style = chosen or ("virtual" if client.meta.endpoint_url.endswith(".amazonaws.com") else "path")
    config = _CONFIG.merge(Config(s3={"addressing_style": style}))  # type: ignore[arg-type]
    return session.client("s3", config=config, **options)


def _is_missing_key(error: ClientError) -> bool:
    is_404 = error.response["ResponseMetadata"]["HTTPStatusCode"] == 404
    return is_404 and error.response["Error"].get("Code") != "NoSuchBucket"


def _send_at_once(request: AWSRequest, **_: object) -> None:
    """Drop `Expect: 100-continue`, which costs a round trip, or a second if the server ignores it."""
    del request.headers["Expect"]


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        lasting = error.response["ResponseMetadata"]["HTTPStatusCode"] in (301, 401, 403, 404)
        raise StoreAway(str(error), lasting=lasting) from error
    except (BotoCoreError, HTTPError, OSError) as error:
        lasting = isinstance(error, NoCredentialsError | PartialCredentialsError | ParamValidationError)
        raise StoreAway(str(error), lasting=lasting) from error
