"""What a model writes, on the job, in its events and in the client."""

import openai
import pytest

from inkmill.client import Client, Text
from tests.api.routes.test_events import watching

ASK = {"prompt": "[slow] a kite?", "output": "text", "max_tokens": 14}
UNSIZED = {"width": None, "height": None, "num_inference_steps": None}


def test_an_answer_streams_as_it_is_written_and_stays_on_the_job(writer):
    with watching(writer, writer.submit(**ASK, **UNSIZED)) as stream:
        *events, (_, job) = stream
    texts = [data for name, data in events if name == "text"]
    [output] = job["output"]
    assert len(texts) > 2
    assert "".join(data["delta"] for data in texts) == texts[-1]["text"] == job["text"] == output["text"]
    assert (output["width"], output["finish_reason"], output["completion_tokens"]) == (None, "length", 14)
    assert writer.download(job).decode() == job["text"]
    with watching(writer, job) as stream:
        assert dict(stream)["text"]["delta"] == job["text"]


def test_a_rewrite_is_reported_on_the_job_and_in_openais_reply(writer):
    rewrite = {"rewrite": "recaption", "max_tokens": 6}
    job = writer.finish(writer.submit(prompt="a kite", **rewrite))
    assert job["revised_prompt"] == job["output"][0]["revised_prompt"] == job["text"].strip() != ""
    with openai.OpenAI(base_url=f"{writer.url}/v1", api_key=writer.key) as sdk:
        assert (
            sdk.images.generate(prompt="a kite", extra_body=rewrite).data[0].revised_prompt
            == job["text"].strip()
        )
    plain = writer.finish(writer.submit())
    assert (plain["text"], plain["revised_prompt"]) == (None, None)


def test_the_card_says_whether_a_model_writes_and_names_its_adapters(service, writer):
    for cluster, expected in ((service, (False, [])), (writer, (True, ["ink", "styles/chalk"]))):
        with Client(cluster.url, cluster.key) as client:
            assert (client.model().writes, client.model().loras) == expected


def test_a_retry_repeats_no_text_and_says_when_it_has_written_something_else(puppet):
    with Client(puppet.url, puppet.key) as client:
        job = client.submit({"prompt": "Go on.", "output": "text"})
        texts = (event for event in client.watch(job) if isinstance(event, Text))
        first = puppet.claim()
        first.text = "Once \0 \U0001fa81"
        assert next(texts).delta == first.text
        first.crash()
        second = puppet.claim()
        second.text = "Once"
        second.give_back()
        assert client.get(job).text == first.text
        third = puppet.claim()
        third.text = f"{first.text} upon"
        assert next(texts) == Text(third.text, " upon", False)
        third.crash()
        puppet.claim().answer("Twice")
        assert list(texts) == [Text("Twice", "Twice", True)]


def test_a_worker_that_has_lost_its_job_writes_nothing(puppet):
    job = puppet.submit(output="text", **UNSIZED)
    claim = puppet.claim()
    puppet.http.post(f"/v1/jobs/{job['id']}/cancel")
    claim.answer("Too late")
    assert puppet.finish(job, "canceled")["text"] is None


def test_a_chat_stream_rides_out_a_retry_and_fails_rather_than_garble(puppet):
    with openai.OpenAI(base_url=f"{puppet.url}/v1", api_key=puppet.key) as sdk:
        messages = [{"role": "user", "content": "Go on."}]
        stream = sdk.chat.completions.create(model="narrator", messages=messages, stream=True)
        deltas = filter(None, (chunk.choices[0].delta.content for chunk in stream))
        for text, news in (("Once", "Once"), ("Once upon", " upon")):
            claim = puppet.claim()
            claim.text = text
            assert next(deltas) == news
            claim.crash()
        puppet.claim().answer("Twice upon a time")
        with pytest.raises(openai.APIError, match="reads differently"):
            next(deltas)
