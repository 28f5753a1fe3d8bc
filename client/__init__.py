"""The Python client, sync and async. It needs only httpx, and starts without the service's libraries."""

from inkmill.client.asynchronous import AsyncClient
from inkmill.client.errors import (
    APIError,
    InkmillError,
    InvalidWebhook,
    JobFailed,
    Unreachable,
    WaitTimeout,
)
from inkmill.client.records import (
    ApiKey,
    Event,
    File,
    Group,
    GroupWebhook,
    Job,
    Lora,
    Model,
    Output,
    Page,
    Plan,
    Preview,
    Progress,
    Text,
    Usage,
    Voice,
    Webhook,
)
from inkmill.client.synchronous import Client
from inkmill.client.webhooks import verify_webhook

__all__ = [
    "APIError",
    "ApiKey",
    "AsyncClient",
    "Client",
    "Event",
    "File",
    "Group",
    "GroupWebhook",
    "InkmillError",
    "InvalidWebhook",
    "Job",
    "JobFailed",
    "Lora",
    "Model",
    "Output",
    "Page",
    "Plan",
    "Preview",
    "Progress",
    "Text",
    "Unreachable",
    "Usage",
    "Voice",
    "WaitTimeout",
    "Webhook",
    "verify_webhook",
]
