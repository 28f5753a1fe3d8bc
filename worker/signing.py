"""Signs outputs with a C2PA manifest, which names the model, and never the prompt or the customer."""

import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from inkmill.infra.errors import Misconfigured
from inkmill.infra.queue.job import Job
from inkmill.infra.queue.leases import Chunk, Leases
from inkmill.infra.settings import Settings
from inkmill.pipeline.audio.formats import CONTENT_TYPES
from inkmill.pipeline.engine import Artifact
from inkmill.pipeline.errors import GenerationError
from inkmill.pipeline.pictures.write import AI_EDITED, AI_GENERATED, write_picture

# The library can put no manifest in Opus, raw AAC, PCM or text.
SIGNED_TYPES = {"image/png", "image/jpeg", "image/webp", "audio/wav", "audio/flac", "audio/mpeg"}
_OFFLINE = {
    "builder": {"thumbnail": {"enabled": False}},
    "verify": {"verify_after_sign": False, "ocsp_fetch": False, "remote_manifest_fetch": False},
}


class Signer:
    """Any thread may sign. It contacts no host, but for the time-stamping service if one is set."""

    def __init__(self, settings: Settings) -> None:
        """It signs a trial picture, so that a bad certificate stops the worker. Raises Misconfigured."""
        try:
            import c2pa
        except ImportError:
            raise Misconfigured("--signing-certificate needs `pip install 'inkmill[signing]'`.") from None
        self._timestamp_url: str | None = (
            None  # An outage of that service must not stop a worker from starting.
        )
        self._chain = _read(settings.signing_certificate, "--signing-certificate")
        self._algorithm, self._key = _parse_key(_read(settings.signing_key, "--signing-key"))
        try:
            blank = write_picture(np.zeros((8, 8, 4), np.uint8), "png", model="", seed=0)
            trial = self._signed(blank, "trial")
            with (
                c2pa.Context.from_dict(_OFFLINE) as context,
                c2pa.Reader("image/png", io.BytesIO(trial), context=context) as reader,
            ):
                report = json.loads(reader.json())
        except c2pa.C2paError as error:
            raise Misconfigured(f"--signing-certificate and --signing-key cannot sign: {error}") from None
        if report["validation_state"] == "Invalid":
            codes = ", ".join(status["code"] for status in report["validation_status"])
            raise Misconfigured(
                f"--signing-certificate and --signing-key give an invalid signature: {codes}."
            )
        self._timestamp_url = settings.signing_timestamp_url

    def sign(self, artifact: Artifact, model: str) -> Artifact:
        """A file that could be signed is never delivered unsigned. Raises GenerationError."""
        import c2pa

        if artifact.content_type not in SIGNED_TYPES:
            return artifact
        try:
            return replace(artifact, data=self._signed(artifact, model))
        except c2pa.C2paError as error:
            raise GenerationError(
                f"The output could not be signed: {error}", code="signing_failed"
            ) from error

    def _signed(self, artifact: Artifact, model: str) -> bytes:
        import c2pa

        action = {
            "action": "c2pa.created",
            "digitalSourceType": AI_EDITED if "mask" in artifact.details else AI_GENERATED,
            "softwareAgent": {"name": model},
        }
        manifest = {
            "claim_generator_info": [{"name": "inkmill"}],
            "assertions": [{"label": "c2pa.actions.v2", "data": {"actions": [action]}}],
        }
        credentials = c2pa.C2paSignerInfo(self._algorithm, self._chain, self._key, self._timestamp_url)
        signed = io.BytesIO()
        with (
            c2pa.Context.from_dict(_OFFLINE) as context,
            c2pa.Signer.from_info(credentials) as signer,
            c2pa.Builder(manifest, context=context) as builder,
        ):
            builder.sign(signer, artifact.content_type, io.BytesIO(artifact.data), signed)
        return signed.getvalue()


class SigningLeases(Leases):
    """A signature covers the whole file, so a listener gets such a format only once it has been signed."""

    async def has_listener(self, job: Job) -> bool:
        content_type = CONTENT_TYPES.get(str(job.order.input.get("output_format")))
        return content_type not in SIGNED_TYPES and await super().has_listener(job)

    async def play(self, chunks: Sequence[Chunk]) -> None:
        await super().play([chunk for chunk in chunks if chunk.content_type not in SIGNED_TYPES])


def _read(path: Path | None, flag: str) -> bytes:
    assert path
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise Misconfigured(f"{flag} is {path}, which cannot be read: {error.strerror}.") from None


def _parse_key(pem: bytes) -> tuple[str, bytes]:
    """C2PA's name for the key's algorithm, and the key in the one form that the library reads."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    try:
        key = serialization.load_pem_private_key(pem, None)
    except (ValueError, TypeError):
        raise Misconfigured("--signing-key should be a private key in PEM, with no passphrase.") from None
    algorithm = "ed25519"
    if isinstance(key, rsa.RSAPrivateKey):
        algorithm = "ps256"
    elif isinstance(key, ec.EllipticCurvePrivateKey):
        algorithm = f"es{min(key.curve.key_size, 512)}"
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return algorithm, key.private_bytes(*form)
