"""Finds the served model that Replicate's `OWNER/NAME` or version stands for, and describes it."""

import hashlib

from fastapi import Request

from inkmill.api.http.auth import authenticate
from inkmill.api.replicate.routing import PREFIX, new_router
from inkmill.api.service import Service, service_of
from inkmill.api.views import rfc3339
from inkmill.infra.errors import NotFound
from inkmill.pipeline.validation import shown

router = new_router()


def version_id(name: str) -> str:
    """Each served model has one version."""
    return hashlib.sha256(name.encode()).hexdigest()


def find_model(service: Service, asked: str) -> str:
    """The served name that is `OWNER/NAME` whole, or else the only one with that `NAME`."""
    whole = [name for name in service.models if name.lower() == asked.lower()]
    found = whole or [name for name in service.models if _last_part(name) == _last_part(asked)]
    if len(found) != 1:
        message = f"There is no one model {shown(asked)}. This server has {', '.join(service.models)}."
        raise NotFound(message, param="model", code="model_not_found")
    return found[0]


def find_version(service: Service, version: str, warnings: list[str]) -> str:
    """The served name for a request's `version`: an id, `OWNER/NAME` or `OWNER/NAME:ID`."""
    if "/" in version:
        return find_model(service, version.partition(":")[0])
    for name in service.models:
        if version_id(name) == version:
            return name
    # The Python client sends the id of `OWNER/NAME:ID` alone, and only Replicate knows whose it is.
    if service.models.default is None:
        message = f"version is {shown(version)}, which names none of this server's models. Leave it out."
        raise NotFound(message, param="version", code="model_not_found")
    warnings.append(f"version {shown(version)} is not known here, so {service.models.default} ran.")
    return service.models.default


@router.get("/models/{owner}/{name}")
async def get_model(request: Request, owner: str, name: str) -> dict[str, object]:
    caller = await authenticate(request)
    service = service_of(request)
    served = find_model(service, f"{owner}/{name}")
    return {
        "url": f"{caller.base_url}{PREFIX}/models/{owner}/{name}",
        "owner": owner,
        "name": name,
        "description": service.models[served].description,
        "visibility": "private",
        "run_count": 0,
        "latest_version": _version(service, served),
        **dict.fromkeys(("github_url", "paper_url", "license_url", "cover_image_url", "default_example")),
    }


@router.get("/models/{owner}/{name}/versions/{version}")
async def get_version(request: Request, owner: str, name: str, version: str) -> dict[str, object]:
    """`run("OWNER/NAME:ID")` asks this after it has made its prediction, so it finds the same model."""
    await authenticate(request)
    service = service_of(request)
    return _version(service, find_version(service, version, []))


def _version(service: Service, name: str) -> dict[str, object]:
    schema = service.models[name].input_type.model_json_schema(ref_template="#/components/schemas/{model}")
    schemas = schema.pop("$defs", {}) | {"Input": schema, "Output": {}}
    return {
        "id": version_id(name),
        "created_at": rfc3339(0),
        "cog_version": "0.9.0",  # Clients rewrite the schemas of versions before 0.3.9.
        "openapi_schema": {"components": {"schemas": schemas}},
    }


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].lower()
