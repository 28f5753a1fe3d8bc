"""A certificate of the kind that C2PA asks for, from an authority that is made on the spot."""

import io
import json
import subprocess
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from inkmill.cli.up.conda import conda_program

OPENSSL_VERSION = "3.6.5"
_STAMPING = """
[tsa]
default_tsa = own
[own]
serial = serial
signer_cert = chain.pem
signer_key = key.pem
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256, sha384, sha512
ess_cert_id_alg = sha256
"""


def signing_settings(folder, key=None, purpose=ExtendedKeyUsageOID.EMAIL_PROTECTION):
    """Writes a chain and its key, and gives the two settings that name them."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    authority = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    usage = x509.KeyUsage(True, *[False] * 8)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(_name("Test signer"))
        .issuer_name(_name("Test authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.BasicConstraints(False, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(
            x509.ExtendedKeyUsage([purpose]), critical=purpose == ExtendedKeyUsageOID.TIME_STAMPING
        )
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False)
        .sign(authority, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    settings = {"signing_certificate": folder / "chain.pem", "signing_key": folder / "key.pem"}
    settings["signing_certificate"].write_bytes(certificate.public_bytes(pem))
    plain = (serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    settings["signing_key"].write_bytes(key.private_bytes(pem, *plain))
    return settings


def time_stamps(folder, receiver):
    """An answer's body for `receiver`: OpenSSL's RFC 3161 reply to the last call."""
    folder.mkdir()
    signing_settings(folder, purpose=ExtendedKeyUsageOID.TIME_STAMPING)
    (folder / "tsa.conf").write_text(_STAMPING)
    (folder / "query").write_bytes(receiver.calls[-1].body)
    openssl = conda_program("openssl", OPENSSL_VERSION, "openssl")
    command = [openssl, "ts", "-reply", "-config", "tsa.conf", "-queryfile", "query"]
    yield subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout


def read_manifest(data, content_type):
    """What the C2PA library's own reader makes of a file."""
    import c2pa

    with c2pa.Reader(content_type, io.BytesIO(data)) as reader:
        return json.loads(reader.json())


def _name(common):
    parts = {NameOID.COMMON_NAME: common, NameOID.ORGANIZATION_NAME: "Tests"}
    return x509.Name([x509.NameAttribute(*part) for part in parts.items()])
