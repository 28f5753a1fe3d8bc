"""Signs S3 links with a copy of the credentials, so that signing never waits for new ones."""

import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import boto3
from botocore.credentials import Credentials, ReadOnlyCredentials, RefreshableCredentials
from botocore.exceptions import NoCredentialsError

from inkmill.infra.store import REVALIDATE

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)

_MARGIN_SECONDS = 60
_RENEW_SECONDS = 300  # between attempts to get credentials that last longer

Connect = Callable[[boto3.Session, ReadOnlyCredentials], "S3Client"]


class LinkPresigner:
    """S3 refuses a link once the credentials that signed it have expired, whatever the link itself says."""

    def __init__(self, connect: Connect, url_seconds: int) -> None:
        self._connect = connect
        self._url_seconds = url_seconds
        self._session = boto3.Session()
        self._renewed_at = -math.inf
        self._credentials: ReadOnlyCredentials | None = None
        self._signer: tuple[S3Client, float] | None = None  # with the time until which it may sign
        self._warned = False
        credentials = self._session.get_credentials()
        if credentials and not isinstance(credentials, RefreshableCredentials):
            self.refresh()

    def refresh(self) -> None:
        """Take up the present credentials, and ask early for new ones if a link would outlast them."""
        credentials = self._current()
        wanted_seconds = self._url_seconds + _MARGIN_SECONDS
        may_renew = time.monotonic() - self._renewed_at > _RENEW_SECONDS
        if may_renew and _expire_within(credentials, wanted_seconds):
            self._renewed_at = time.monotonic()
            self._session = boto3.Session()  # The old one would wait until they had nearly expired.
            credentials = self._current()
        # Asked first, so that a refresh in between errs early.
        are_lasting = not _expire_within(credentials, wanted_seconds)
        signs_until = math.inf
        if isinstance(credentials, RefreshableCredentials):
            signs_until = time.time() + _MARGIN_SECONDS if are_lasting else 0
        frozen = credentials.get_frozen_credentials()
        client = self._signer[0] if self._signer and frozen == self._credentials else None
        self._signer = (client or self._connect(self._session, frozen), signs_until)
        self._credentials = frozen
        if not are_lasting and not self._warned:
            self._warned = True
            log.warning(
                "The AWS credentials expire sooner than --url-seconds, so downloads pass through the API"
            )

    def link(self, bucket: str, key: str) -> str | None:
        """None if the link would die before its time."""
        if self._signer is None:
            return None
        client, signs_until = self._signer
        if time.time() > signs_until:
            return None
        parameters = {"Bucket": bucket, "Key": key, "ResponseCacheControl": REVALIDATE}
        return client.generate_presigned_url("get_object", parameters, self._url_seconds)

    def _current(self) -> Credentials:
        credentials = self._session.get_credentials()
        if credentials is None:
            raise NoCredentialsError
        credentials.get_frozen_credentials()  # This fetches them, if that is due.
        return credentials


def _expire_within(credentials: Credentials, seconds: int) -> bool:
    return isinstance(credentials, RefreshableCredentials) and credentials.refresh_needed(seconds)
