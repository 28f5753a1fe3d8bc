import ssl

import trustme


def certify(name, authority_path):
    """A server's TLS context for `name`. Clients trust it through the file written at `authority_path`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    authority.cert_pem.write_to_path(authority_path)
    return context
