"""LiteLLM, Vercel's AI SDK, and Node's `openai` and `replicate`, against a running service."""

import json
import subprocess
import sys
from base64 import b64decode

import httpx
import pytest

from harness.cluster import clean_environment
from harness.node import node_project
from tests.api.openai.test_images import QUICK, data_url, native

LITELLM = """
import json, sys, litellm
litellm.telemetry = False
url, key, fields = json.loads(sys.argv[1])
service = {"api_base": url, "api_key": key, "extra_body": fields}
messages = [{"role": "user", "content": "a red star"}]
first = litellm.completion("hosted_vllm/sandbox", messages, **service).choices[0].message
messages += [first.model_dump(), {"role": "user", "content": "make it blue"}]
service["extra_body"] |= {"content_format": "markdown"}
second = litellm.completion("openai/sandbox", messages, **service).choices[0].message
print(json.dumps([second.content, second.images[0]["image_url"]["url"]]))
"""
AI_SDK = """
import { generateText } from "ai";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
const [baseURL, apiKey, fields] = JSON.parse(process.argv[2]);
const messages = [{ role: "user", content: "a red star" }];
const first = await generateText({ model: createOpenAI({ baseURL, apiKey }).chat("sandbox"), messages });
messages.push({ role: "assistant", content: first.text }, { role: "user", content: "make it blue" });
const model = createOpenAICompatible({ name: "inkmill", baseURL, apiKey })("sandbox");
const second = await generateText({ model, messages, providerOptions: { inkmill: fields } });
console.log(JSON.stringify(second.text));
"""
NODE_OPENAI = """
import OpenAI, { toFile } from "openai";
const [baseURL, apiKey, fields] = JSON.parse(process.argv[2]);
const client = new OpenAI({ baseURL, apiKey });
const [drawn] = (await client.images.generate({ prompt: "a red star", ...fields })).data;
const image = await toFile(Buffer.from(drawn.b64_json, "base64"), "star.png");
const file = await client.files.create({ file: image, purpose: "vision" });
const edits = [];
for (const source of [{ image }, { image: [image] }, { images: [{ file_id: file.id }] }]) {
  edits.push((await client.images.edit({ prompt: "make it blue", ...source, ...fields })).data[0].b64_json);
}
const stream = await client.images.edit({ prompt: "make it blue", image, stream: true, ...fields });
for await (const event of stream) edits.push(event.b64_json);
await client.files.delete(file.id);
const messages = [{ role: "user", content: "a red star" }];
const chat = await client.chat.completions.create({ model: "sandbox", messages, ...fields });
const refusal = await client.images.generate({ prompt: "a", n: 99 }).catch((error) => error.param);
const [part] = chat.choices[0].message.content;
console.log(JSON.stringify([drawn.b64_json, edits, part.image_url.url, refusal]));
"""
NODE_REPLICATE = """
import Replicate from "replicate";
const [baseUrl, auth, fields] = JSON.parse(process.argv[2]);
const client = new Replicate({ baseUrl, auth });
async function run(model, input, options) {
  const [file] = await client.run(model, { input: { ...input, ...fields }, ...options });
  return Buffer.from(await (await file.blob()).arrayBuffer());
}
const drawn = await run("someone/sandbox", { prompt: "a red star" });
const file = await client.files.create(drawn, { order: "A17" });
const edits = [];
for (const image of [drawn, file.urls.get]) {
  edits.push((await run("someone/sandbox:5c7d5dc6", { prompt: "make it blue", image })).toString("base64"));
}
const input = { prompt: "a red star", ...fields };
const waited = await client.wait(await client.predictions.create({ model: "someone/sandbox", input }));
const refusal = await run("someone/sandbox", { prompt: "a", lora_weights: "ink" }).catch((e) => e.message);
console.log(JSON.stringify([drawn.toString("base64"), edits, waited.output[0], refusal]));
"""


def in_node(script, base_url, service):
    with node_project() as (folder, run):
        (folder / "script.mjs").write_text(script)
        return json.loads(run("node", "script.mjs", json.dumps([base_url, service.key, QUICK])))


def last_edit(service):
    """The newest job's picture, once that job is known to have edited the picture of the one before."""
    edit, first = service.http.get("/v1/jobs?limit=2").json()["data"]
    assert edit["input"]["images"] == [f"sha256:{first['output'][0]['sha256']}"]
    return data_url(service.download(edit))


def test_litellm_draws_and_then_edits_in_a_conversation(service):
    lists = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
    offline = {f"LITELLM_LOCAL_{name}": "True" for name in lists}  # or it fetches them
    command = [sys.executable, "-c", LITELLM, json.dumps([f"{service.url}/v1", service.key, QUICK])]
    done = subprocess.run(command, env=clean_environment() | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    picture = last_edit(service)
    assert json.loads(done.stdout) == [f"![image]({picture})", picture]


def test_the_ai_sdk_draws_and_then_edits_in_a_conversation(service):
    text = in_node(AI_SDK, f"{service.url}/v1", service)
    assert text == f"![image]({last_edit(service)})"


@pytest.fixture(scope="module")
def star_and_edit(service):
    star = native(service, prompt="a red star")
    return star, native(service, prompt="make it blue", images=[data_url(star)])


def test_nodes_openai_draws_uploads_edits_streams_and_chats(service, star_and_edit):
    star, edit = star_and_edit
    drawn, edits, chatted, refusal = in_node(NODE_OPENAI, f"{service.url}/v1", service)
    assert (b64decode(drawn), chatted, refusal) == (star, data_url(star), "n")
    assert [b64decode(each) for each in edits] == [edit] * 4


def test_nodes_replicate_draws_uploads_edits_and_waits(service, star_and_edit):
    star, edit = star_and_edit
    drawn, edits, link, refusal = in_node(NODE_REPLICATE, f"{service.url}/replicate/v1", service)
    assert b64decode(drawn) == httpx.get(link).content == star
    assert [b64decode(each) for each in edits] == [edit] * 2
    assert "Did you mean loras?" in refusal
