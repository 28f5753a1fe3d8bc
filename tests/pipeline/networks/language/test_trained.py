"""The decoder, the tokenizer and the writer on a trained model, beside transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from harness.hub import download_or_skip
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.kernels.decode.plain import DecodeKernels
from inkmill.pipeline.kernels.formats import Format
from inkmill.pipeline.kernels.pack import Places
from inkmill.pipeline.kernels.plain import PlainKernels
from inkmill.pipeline.networks.language.cached import CachedDecoder
from inkmill.pipeline.networks.language.config import LanguageConfig
from inkmill.pipeline.networks.language.model import LanguageModel, Names
from inkmill.pipeline.networks.language.template import Template
from inkmill.pipeline.networks.language.tokenizer import read_tokenizer
from inkmill.pipeline.networks.language.writer import Writer, Writing
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.weights.stored import StoredWeights

CPU = torch.device("cpu")
SYSTEM = ("system", "You answer in one short sentence.")
STORY = (
    "The mill stood where the river narrowed, and every autumn the farmers brought their grain to it. "
    "The miller's daughter kept the books, in an ink that she boiled herself from oak galls and iron."
)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def folder():
    return download_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def config(folder):
    return LanguageConfig.model_validate_json((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def template(folder):
    return Template(read_tokenizer(Checkpoint.locate(str(folder)), ""), sees_pictures=False)


@pytest.fixture(scope="module")
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def story(template, reference):
    """Its tokens, and the logits that follow each."""
    (ids,) = template.chat([SYSTEM, ("user", STORY)], [])
    return ids, reference(torch.tensor([ids])).logits[0].detach()


def load(folder, config, dtype=torch.float32, form=Format.FULL):
    kernels = PlainKernels(dtype, config.head_dim, config.rms_norm_eps, config.shared_heads)
    loader = MatrixLoader(StoredWeights(folder, CPU, dtype), CPU, kernels, form)
    model = LanguageModel(config, loader, Names("model"))
    loader.weights.finish()
    return model


def divergence(logits, wanted):
    """The mean KL divergence of a token's chances from the reference's."""
    ours, theirs = logits.float().log_softmax(-1), wanted.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("text", [STORY, "  naïve café, 東京 🪁\n\n12345 + 6", "it's\t'quoted'"])
def test_a_conversation_has_the_tokens_of_the_models_own_template(folder, template, text):
    turns = [SYSTEM, ("user", text)]
    messages = [{"role": role, "content": said} for role, said in turns]
    # AutoTokenizer would put GPT-2's splitting in place of the one in this model's tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert list(template.chat(turns, [])[0]) == theirs["input_ids"]


def test_each_number_format_stays_close_and_int8_closer_than_fp8(folder, config, story):
    ids, wanted = story

    def measured(dtype, form):
        model = load(folder, config, dtype, form)
        first, prefix = model.read([ids[:20]])
        rest, _ = model.read([ids[20:]], [prefix])
        return divergence(model.logits(torch.cat([first, rest])), wanted)

    assert measured(torch.float32, Format.FULL) < 1e-6
    assert measured(torch.bfloat16, Format.FULL) < 0.004
    int8 = measured(torch.float32, Format.INT8)
    assert 1e-4 < int8 < 0.01
    assert int8 < measured(torch.float32, Format.FP8) / 3


def test_the_layers_as_speech_folds_them_give_the_same_logits(folder, config, story):
    ids, wanted = story
    weights = StoredWeights(folder, CPU, torch.float32)
    kernels = DecodeKernels()
    decoder = CachedDecoder(config, weights, "model", kernels, window=256, ring=256)
    words = weights.take("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
    rows = words[torch.tensor([ids])]
    places = Places.of([decoder.new_cache(len(ids))], [0])
    states = torch.cat([decoder(rows[:, :-1], places), decoder(rows[:, -1:], places, len(ids) - 1)], dim=1)
    assert divergence(kernels.linear(states, decoder.head(words))[0], wanted) < 1e-6


def test_texts_that_are_written_together_are_those_that_transformers_generates(
    folder, config, template, reference
):
    questions = ["What is the capital of France?", "Name a colour of the sea."]
    writings = [Writing(template.chat([SYSTEM, ("user", each)], []), max_tokens=12) for each in questions]
    writer = Writer(load(folder, config), template)
    for writing in writings:
        writer.begin(writing, [])
    while not all(writing.ended for writing in writings):
        writer.advance(writings)
    for writing in writings:
        prompt = torch.tensor(writing.prompt)
        theirs = reference.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
        assert writing.ids == [token for token in theirs.tolist() if token not in template.stop_tokens]
    assert (writings[0].text, writings[0].finish_reason) == ("The capital of France is Paris.", "stop")
