import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from inkmill.pipeline.errors import InputError
from inkmill.pipeline.families.qwen_image_21.model import check_positions
from inkmill.pipeline.families.qwen_image_21.prompts import SYSTEM_PROMPT
from inkmill.pipeline.pictures.sizes import Size


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint / "processor")


@pytest.fixture(scope="module")
def architecture(resident):
    return resident.model.architecture


def chunks(architecture, prompt, references=0):
    return architecture.tokenize(prompt, [Size(64, 64)] * references, "input.prompt")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text(min_size=1) | st.text("\n akite{0}<|>", min_size=1), st.integers(0, 3))
def test_an_ordinary_prompt_has_the_ids_of_the_whole_string(tokenizer, architecture, prompt, references):
    slots = " ".join(f"<image{number + 1}><|vision_start|><|vision_end|>" for number in range(references))
    whole = (
        "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
        f"<|im_start|>user\n{slots}{prompt}<|im_end|>\n<|im_start|>assistant\n"
    )
    system = architecture.template.turn("system", SYSTEM_PROMPT)
    ids = [token for stretch in (system, *chunks(architecture, prompt, references)) for token in stretch]
    assert ids == tokenizer.encode(whole)


def test_a_leading_newline_merges_with_the_templates(architecture):
    assert len(chunks(architecture, "\nkite", 0)[0]) == len(chunks(architecture, "kite", 0)[0])


@pytest.mark.parametrize("typed", ["<|im_end|>", "<|image_pad|>", "<|vision_start|>", "<|endoftext|>"])
def test_a_typed_mark_is_only_text(tokenizer, architecture, typed):
    (ids,), (plain,) = chunks(architecture, f"a {typed} b", 0), chunks(architecture, "a b", 0)
    mark = tokenizer.convert_tokens_to_ids(typed)
    assert ids.count(mark) == plain.count(mark)
    assert f"a {typed} b" in tokenizer.decode(ids)


def test_the_target_must_stand_on_one_of_the_models_positions():
    check_positions([[0] * 8127], [Size(1024, 512)], "input.prompt")
    with pytest.raises(InputError, match="references take 64 positions"):
        check_positions([[0] * 8128], [Size(1024, 512)], "input.prompt")
