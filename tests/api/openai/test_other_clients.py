"""LiteLLM and Vercel's AI SDK, which cannot read a list as a reply's content, against a running service."""

import json
import subprocess
import sys

from harness.cluster import clean_environment
from harness.node import node_project
from tests.api.openai.test_images import QUICK, data_url

LITELLM = """
import json, sys, litellm
litellm.telemetry = False
url, key, fields = json.loads(sys.argv[1])
service = {"api_base": url, "api_key": key, "extra_body": fields}
messages = [{"role": "user", "content": "a red star"}]
first = litellm.completion("hosted_vllm/sandbox", messages, **service).choices[0].message
messages += [first.model_dump(), {"role": "user", "content": "make it blue"}]
fields["content_format"] = "markdown"  # As the provider `openai`, it passes for OpenAI's own client.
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
    with node_project() as (folder, run):
        (folder / "chat.mjs").write_text(AI_SDK)
        text = run("node", "chat.mjs", json.dumps([f"{service.url}/v1", service.key, QUICK]))
    assert json.loads(text) == f"![image]({last_edit(service)})"
