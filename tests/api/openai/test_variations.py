"""Other services' ways to ask for a variation."""

import pytest
from openai import OpenAI

from inkmill.pipeline.pictures.inline import data_url
from tests.pipeline.pictures.forms import SCENE, saved


def test_openais_route_starts_from_the_picture(service):
    with OpenAI(base_url=f"{service.url}/v1", api_key=service.key) as sdk:
        reply = sdk.images.create_variation(image=saved(SCENE), model="dall-e-2", size="64x64")
    job = service.get({"id": reply.job_id})["input"]
    assert (job["images"], bool(job["init_image"]), job["strength"], reply.warnings) == ([], True, 0.6, [])
    assert service.http.post("/v1/images/variations", json={}).json()["error"]["param"] == "image"


@pytest.mark.parametrize("name", ["strength", "prompt_strength"])
def test_replicates_strength_starts_from_the_picture(service, name):
    given = {"prompt": "a", "image": data_url(saved(SCENE), "image/png"), name: 0.1}
    reply = service.http.post("/replicate/v1/predictions", json={"version": "sandbox", "input": given})
    job = service.finish(reply.raise_for_status().json())["input"]
    assert (job["images"], bool(job["init_image"]), job["strength"]) == ([], True, 0.1)


def test_a_strength_on_openais_edits_starts_from_the_picture(service):
    with OpenAI(base_url=f"{service.url}/v1", api_key=service.key) as sdk:
        reply = sdk.images.edit(image=saved(SCENE), prompt="a", extra_body={"strength": 0.1})
    job = service.get({"id": reply.job_id})["input"]
    assert (job["images"], bool(job["init_image"]), job["strength"], reply.warnings) == ([], True, 0.1, [])
