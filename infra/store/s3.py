"""S3, or anything that speaks it, as the store."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import boto3
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
)
from urllib3.exceptions import HTTPError

from inkmill.infra.errors import Misconfigured
from inkmill.infra.store import StoreAway, Stored

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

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


class S3Store:
    def __init__(self, bucket: str, prefix: str, url_seconds: int, public_url: str | None) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix.strip('/')}/" if prefix.strip("/") else ""
        self._url_seconds = url_seconds
        try:
            self._client = _connect(None)
            self._client.meta.events.register("before-sign.s3.PutObject", _send_at_once)
            # The host is part of what is signed, so links need a client that has the public one.
            self._signer = _connect(public_url) if public_url else self._client
        except (BotoCoreError, ValueError) as error:
            raise Misconfigured(f"Cannot use the store at --store. {error}") from None

    def put(self, key: str, data: bytes, content_type: str) -> None:
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        with _outages():
            self._client.put_object(
                Bucket=self._bucket,
                Key=self.full_key(key),
                Body=data,
                ContentType=content_type,
                ContentMD5=md5,
            )

    def get(self, key: str) -> bytes | None:
        with _outages():
            try:
                return self._client.get_object(Bucket=self._bucket, Key=self.full_key(key))["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None

    def get_start(self, key: str, count: int) -> bytes | None:
        """At most the first `count` bytes."""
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

    def delete(self, keys: Sequence[str]) -> None:
        # One at a time: the bulk call needs a checksum that servers disagree about, and a job has few files.
        with _outages():
            for key in keys:
                self._client.delete_object(Bucket=self._bucket, Key=self.full_key(key))

    def scan(self, folder: str) -> Iterator[Stored]:
        pages = self._client.get_paginator("list_objects_v2")
        with _outages():
            for page in pages.paginate(Bucket=self._bucket, Prefix=self.full_key(folder)):
                for found in page.get("Contents", []):
                    yield Stored(found["Key"].removeprefix(self._prefix), found["LastModified"].timestamp())

    def full_key(self, key: str) -> str:
        return self._prefix + key

    def link(self, key: str, api_url: str) -> str:
        with _outages():
            return self._signer.generate_presigned_url(
                "get_object", {"Bucket": self._bucket, "Key": self.full_key(key)}, self._url_seconds
            )


def _connect(endpoint_url: str | None) -> "S3Client":
    session = boto3.Session()
    client = session.client("s3", endpoint_url=endpoint_url, config=_CONFIG)
    # Other servers seldom have a DNS name for each bucket, unless the AWS config file says that they do.
    chosen = (getattr(client.meta.config, "s3", None) or {}).get("addressing_style")
    style = chosen or ("virtual" if client.meta.endpoint_url.endswith(".amazonaws.com") else "path")
    config = _CONFIG.merge(Config(s3={"addressing_style": style}))  # type: ignore[arg-type]
    return session.client("s3", endpoint_url=endpoint_url, config=config)


def _send_at_once(request: AWSRequest, **_: object) -> None:
    """boto3 asks leave to send each body, which costs a round trip, or a second if it is not answered."""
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
