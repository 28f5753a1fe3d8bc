"""Checks that a webhook came from the service."""

import json
from collections.abc import Mapping

from inkmill.client.errors import InvalidWebhook
from inkmill.client.records import Group, GroupWebhook, Job, Webhook, build


def verify_webhook(body: bytes | str, headers: Mapping[str, str], secret: str) -> Webhook | GroupWebhook:
    """Check and parse a delivery. `body` must be exactly as it was received. Raises InvalidWebhook."""
    import standardwebhooks  # here, because only a receiver needs it

    named = {name.lower(): value for name, value in headers.items()}
    verifier = standardwebhooks.Webhook(secret)
    try:
        verifier.verify(body, named)
    except (standardwebhooks.WebhookVerificationError, ValueError) as failure:
        raise InvalidWebhook(f"This webhook cannot be trusted: {failure}.") from failure
    payload = json.loads(body)
    if payload["type"] == "group.ended":
        return GroupWebhook(named["webhook-id"], payload["type"], build(Group, payload["data"]))
    return Webhook(named["webhook-id"], payload["type"], Job.parse(payload["data"]))
