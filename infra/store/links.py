"""Signs links, which stand in for an API key until they expire."""

import hmac
import time


class LinkSigner:
    """A subject is what one link gives access to, such as a file's key in the store."""

    def __init__(self, secret: str, lifetime_seconds: int) -> None:
        self._secret = secret.encode()
        self._lifetime_seconds = lifetime_seconds

    def query(self, subject: str, *, steady_since: float | None = None) -> str:
        """What follows the `?` in a new link.

        With `steady_since`, the link changes only at each tenth of its lifetime from that moment, so that two
        reads of an unchanged thing are equal.
        """
        signed_at = time.time()
        if steady_since is not None:
            period = self._lifetime_seconds / 10
            signed_at = steady_since + max(0, signed_at - steady_since) // period * period
        expires = str(int(signed_at) + 1 + self._lifetime_seconds)
        return f"expires={expires}&signature={self._signature(subject, expires)}"

    def honours(self, subject: str, expires: str, signature: str) -> bool:
        """Whether these are the parts of a link that was made here and has not expired."""
        signed = hmac.compare_digest(signature.encode(), self._signature(subject, expires).encode())
        return signed and time.time() < int(expires)

    def _signature(self, subject: str, expires: str) -> str:
        return hmac.new(self._secret, f"{subject}\n{expires}".encode(), "sha256").hexdigest()
