"""Signs links, which stand in for an API key until they expire."""

import hmac
import time


class LinkSigner:
    """A subject is what one link gives access to, such as a file's key in the store."""

    def __init__(self, secret: str, lifetime_seconds: int) -> None:
        self._secret = secret.encode()
        self._lifetime_seconds = lifetime_seconds

    def query(self, subject: str) -> str:
        """What follows the `?` in a new link."""
        expires = str(int(time.time()) + 1 + self._lifetime_seconds)
        return f"expires={expires}&signature={self._signature(subject, expires)}"

    def honours(self, subject: str, expires: str, signature: str) -> bool:
        """Whether these are the parts of a link that was made here and has not expired."""
        signed = hmac.compare_digest(signature.encode(), self._signature(subject, expires).encode())
        return signed and time.time() < int(expires)

    def _signature(self, subject: str, expires: str) -> str:
        return hmac.new(self._secret, f"{subject}\n{expires}".encode(), "sha256").hexdigest()
