from functools import partial

import openai
import pytest

from tests.api.openai.test_images import LARGE, QUICK, data_url, native


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("parameters", [QUICK, {"extra_body": QUICK}], ids=["top level", "nested"])
def test_chat_answers_with_a_data_url(service, sdk, parameters):
    answer = sdk.chat.completions.create(model="sandbox", messages=user("a red star"), extra_body=parameters)
    [part] = answer.choices[0].message.content
    assert part["image_url"]["url"] == data_url(native(service, prompt="a red star"))
    assert (answer.seed, answer.warnings) == (3, [])


def test_pictures_in_the_last_user_message_make_it_an_edit(service, sdk):
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(LARGE)}},
        {"type": "text", "text": "make it blue"},
    ]
    messages = [*user("a red star"), {"role": "assistant", "content": None}, *user(parts)]
    answer = sdk.chat.completions.create(model="sandbox", messages=messages, temperature=1, extra_body=QUICK)
    expected = native(service, prompt="make it blue", images=[data_url(LARGE)])
    assert answer.choices[0].message.content[0]["image_url"]["url"] == data_url(expected)
    assert ["temperature" in answer.warnings[0], "last user message" in answer.warnings[1]] == [True, True]


def test_a_streamed_chat_spells_the_picture_as_markdown(service, sdk):
    chunks = list(
        sdk.chat.completions.create(model="sandbox", messages=user("a"), stream=True, extra_body=QUICK)
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == f"![image]({data_url(service.download(chunks[-1].job_id))})"
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("content_format", ["parts", "markdown"])
def test_a_follow_up_edits_the_conversations_latest_picture(service, sdk, content_format):
    ask = partial(
        sdk.chat.completions.create, model="sandbox", extra_body=QUICK | {"content_format": content_format}
    )
    messages = user(
        [{"type": "image_url", "image_url": {"url": data_url(LARGE)}}, {"type": "text", "text": "a"}]
    )
    first = ask(messages=messages)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *user("make it blue")]
    second = ask(messages=messages)
    expected = native(service, prompt="make it blue", images=[f"job:{first.job_id}"])
    assert service.download(second.job_id) == expected
    assert "edits the picture in messages[1]" in second.warnings[0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "system", "content": "Draw."}]}, "messages"),
        ({"messages": user([{"type": "input_audio", "input_audio": {}}])}, "messages[0].content[0]"),
        ({"messages": user("a"), "tool_choice": "required"}, "tool_choice"),
        ({"messages": user("a"), "extra_body": {"prompt": "b"}}, "prompt"),
        ({"messages": user(7)}, "messages[0].content"),
        ({"messages": user("Describe it."), "modalities": ["text"]}, "modalities"),
    ],
)
def test_what_an_image_model_cannot_answer_is_refused(sdk, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.chat.completions.create(model="sandbox", **fields)
    assert refusal.value.param == param


@pytest.fixture
def ask(writer):
    with openai.OpenAI(base_url=f"{writer.url}/v1", api_key=writer.key) as client:
        yield partial(client.chat.completions.create, model="small", modalities=["text"])


def test_a_conversation_with_a_picture_is_answered_in_words_streamed_or_not(writer, ask):
    picture = {"type": "image_url", "image_url": {"url": data_url(LARGE)}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        *user([picture, {"type": "text", "text": "What is it?"}]),
        {"role": "assistant", "content": "Noise."},
        *user("[slow] What colour?"),
    ]
    answer = ask(messages=messages, max_completion_tokens=6)
    job = writer.get(answer.job_id)
    assert [job["input"][name] for name in ("system_prompt", "history", "prompt")] == [
        "Be brief.",
        [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "Noise."}],
        "[slow] What colour?",
    ]
    assert (len(job["input"]["images"]), answer.warnings) == (1, [])
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (job["text"], "length")
    assert answer.usage.total_tokens == job["output"][0]["prompt_tokens"] + 6

    *chunks, last = ask(messages=messages, max_tokens=6, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert (len(pieces) > 1, "".join(pieces)) == (True, job["text"])
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage) == ("length", [], answer.usage)


def test_a_model_that_can_do_both_draws_unless_only_text_is_asked_for(ask):
    messages = [{"role": "system", "content": "Embellish."}, *user("a kite")]
    rewrite = {"rewrite": "recaption", "max_tokens": 4}
    answer = ask(messages=messages, modalities=["text", "image"], extra_body=rewrite)
    assert answer.choices[0].message.content[0]["type"] == "image_url"
    assert answer.choices[0].message.reasoning_content.strip() == answer.revised_prompt
    worded = ask(messages=messages, modalities=None, max_tokens=4, extra_body={"output": "text"})
    assert isinstance(worded.choices[0].message.content, str)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop": ["."]}, "stop"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": [*user("a"), {"role": "assistant", "content": "It is"}]}, "messages[1]"),
    ],
)
def test_what_would_change_an_answer_in_words_is_refused(ask, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(**{"messages": user("a")} | fields)
    assert refusal.value.param == param


def test_openais_own_client_gets_parts_when_it_asks_for_the_raw_response(sdk):
    raw = sdk.chat.completions.with_raw_response.create(
        model="sandbox", messages=user("a"), extra_body=QUICK, timeout=60.0
    )
    assert raw.parse().choices[0].message.content[0]["type"] == "image_url"
