"""/openapi.json, as a generator of types reads it, and against what the service really answers."""

import json

from harness.cluster import QUICK
from harness.node import node_project
from harness.waiting import until

TYPES = """
import type { components, paths, webhooks } from "./api";
type Answer<Operation, Type extends string> =
  Operation extends { responses: { 200: { content: Record<Type, infer Body> } } } ? Body : never;
type Request = components["schemas"]["JobRequest"];
type Images = paths["/v1/images/generations"]["post"];
type Chat = paths["/v1/chat/completions"]["post"];
const readme: Request = { input: { prompt: "a red kite" } };
const adapted: Request = { input: { prompt: "", loras: [{ name: "ink" }] }, priority: "low" };
// @ts-expect-error
const misspelt: Request = { input: { prompt: "", sede: 1 } };
// @ts-expect-error
const empty: Answer<Images, "application/json"> = {};
"""


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: {")]
    assert lines
    return [json.loads(line) for line in lines]


def test_generated_types_accept_the_readmes_request_and_real_answers(service):
    post = service.http.post
    job = service.submit(webhook=f"{service.receiver.url}/typed")
    chat = {"messages": [{"role": "user", "content": "a kite"}], **QUICK}
    del chat["prompt"]
    streamed = {"stream": True, "partial_images": 1}
    answers = {
        'Answer<paths["/v1/jobs/{job_id}/events"]["get"], "text/event-stream">[]': events(
            service.http.get(job["events_url"])
        ),
        'Answer<Images, "application/json">': post("/v1/images/generations", json=QUICK).json(),
        'Answer<Images, "text/event-stream">[]': events(
            post("/v1/images/generations", json=QUICK | streamed)
        ),
        'Answer<Chat, "application/json">': post("/v1/chat/completions", json=chat).json(),
        'Answer<Chat, "text/event-stream">[]': events(post("/v1/chat/completions", json=chat | streamed)),
        'webhooks["job"]["post"]["requestBody"]["content"]["application/json"]': until(
            lambda: [call.json() for call in service.receiver.calls if call.path == "/typed"]
        )[0],
    }
    checks = [f"({json.dumps(answer)}) satisfies {kind};" for kind, answer in answers.items()]
    with node_project() as (folder, run):
        (folder / "openapi.json").write_text(service.http.get("/openapi.json").text)
        (folder / "check.ts").write_text("\n".join([TYPES, *checks]))
        run("openapi-typescript", "openapi.json", "--output", "api.ts")
        run("tsc", "--strict", "--noEmit", "--skipLibCheck", "--lib", "es2020", "check.ts")


def test_the_descriptions_examples_are_accepted(service):
    description = service.http.get("/openapi.json").json()
    [example] = description["components"]["schemas"]["JobRequest"]["examples"]
    assert service.http.post("/v1/jobs/check", json=example).status_code == 200
