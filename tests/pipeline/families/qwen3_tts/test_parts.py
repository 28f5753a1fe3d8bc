"""How a long text is cut, and what becomes of each part."""

import io
from itertools import pairwise

import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from inkmill.pipeline.errors import GenerationError
from inkmill.pipeline.families.qwen3_tts import parts
from inkmill.pipeline.families.qwen3_tts.parts import expected_frames, most_frames, split
from tests.pipeline.families.qwen3_tts.test_engine import load, speak, start

ENGLISH = "The harbour was quiet, and the boats lay still. "
SENTENCES = ["The kite rose high.", "The children ran!", "The sea was blue."]
FREE = {"max_new_tokens": None, "output_format": "pcm"}


@pytest.mark.parametrize(
    ("filler", "sentence"),
    [
        (ENGLISH, "At noon the ferry brought Dr. Okafor and her two assistants."),
        (ENGLISH, "The letter was signed by J. R. Whitcombe of the harbour office."),
        (ENGLISH + "\n", "1. Tie up the boat and check both of the lines twice."),
        (ENGLISH, "1. Tie up the boat and check both of the lines twice."),
        (ENGLISH, "It costs 3.50, he said. 🙂"),
        ("Der Hafen lag still, und die Boote auch. ", "Die Fähre fährt am 3. Oktober zur Insel."),
        ("Le port est calme et les bateaux aussi. ", "Le soir, M. Dupont prend le bac."),
        ("El puerto es tranquilo y los barcos también. ", "Hoy llega el Sr. García con su hija."),
        ("Il porto è calmo e anche le barche. ", "Oggi arriva il Sig. Rossi con la figlia."),
        ("O porto é calmo e os barcos também. ", "Hoje chega a Dra. Ana com a filha."),
        ("В гавани было тихо. ", "Там жил А. С. Пушкин с семьёй."),  # noqa: RUF001
        ("风筝飞得很高，孩子们在跑。", "海是蓝的，天也是蓝的。"),  # noqa: RUF001
        ("港は静かでした。", "船が、ゆっくり来ました。"),
        ("항구는 조용했습니다. ", "배가 천천히 들어왔습니다."),
    ],
)
def test_wherever_the_limit_falls_in_a_sentence_the_sentence_stays_whole(filler, sentence, monkeypatch):
    before = filler * 4
    for length in range(len(sentence)):
        monkeypatch.setattr(parts, "_PART_FRAMES", parts._frames(before + sentence[:length]) + 0.01)
        assert split(before + sentence) in ([before.strip(), sentence], [before + sentence])
    assert split(before + sentence, each_sentence=True) == [filler.strip()] * 4 + [sentence]


def test_a_long_quotation_is_cut_between_its_sentences():
    cut = split(f"“{'Go and see Dr. Okafor, he is in. ' * 60}Now.”")
    assert len(cut) > 1
    assert all(part.endswith("is in.") for part in cut[:-1])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["word ", "End. ", "风", "好。", "x", "a, ", "7. ", '"b']), st.integers(1, 900)
        ),
        min_size=1,
        max_size=5,
    ),
    st.booleans(),
)
def test_parts_hold_all_of_any_text_and_none_is_too_long_or_empty(runs, each_sentence):
    whole = "".join(piece * count for piece, count in runs)
    cut = split(whole, each_sentence=each_sentence)
    assert "".join("".join(cut).split()) == "".join(whole.split())
    assert all(6 < expected_frames(part) < 770 for part in cut)


@pytest.mark.parametrize(
    ("text", "slow_seconds"), [("3 times.", 4), ("777777777", 10), ("好。", 3), (ENGLISH * 15, 150)]
)
def test_the_bound_leaves_room_for_slow_speech_and_no_more(text, slow_seconds):
    assert slow_seconds < most_frames(text) * 0.08 < 2.5 * slow_seconds


@pytest.fixture(scope="module")
def engines(folders):
    return {name: load(folder) for name, folder in folders.items()}


@pytest.fixture
def ending(monkeypatch):
    """Makes an engine's successive parts end after these numbers of frames. None never ends."""

    def arrange(engine, *lengths):
        lengths = iter(lengths)
        ends = {}
        advance = type(engine)._advance
        end_code = engine.config.talker.codec_eos_token_id

        def scripted(speech, frame):
            if speech.utterance not in ends:
                ends[speech.utterance] = next(lengths)
            first = frame.codes[0] % end_code
            if speech.utterance.frames == ends[speech.utterance]:
                first = end_code
            advance(engine, speech, frame._replace(codes=[first, *frame.codes[1:]]))

        monkeypatch.setattr(engine, "_advance", scripted)
        return engine

    return arrange


def test_a_long_text_is_spoken_whole_as_its_parts_would_be(engines, ending, monkeypatch):
    engine = ending(engines["preset"], *[4] * 7)
    monkeypatch.setattr(parts, "_PART_FRAMES", 20)
    alone = [speak(engine, prompt=each, temperature=0, **FREE).encode().data for each in SENTENCES]
    assert speak(engine, prompt=" ".join(SENTENCES), temperature=0, **FREE).encode().data == b"".join(alone)
    capped = speak(engine, prompt=" ".join(SENTENCES), temperature=0, max_new_tokens=3)
    assert (len(capped.codes), capped.truncated) == (2, True)


def test_a_runaway_part_that_nobody_has_heard_is_made_again(engines, ending):
    engine = ending(engines["preset"], 3, None, 5)
    speech = speak(engine, prompt="Hello. Yes.", timestamps=True, **FREE)
    output = engine.finish(speech).encode()
    assert (len(speech.codes), len(output.data)) == (8, 8 * 1920 * 2)
    assert [each["end"] for each in output.details["sentences"]] == [0.24, 0.64]
    assert "truncated" not in output.details


def test_a_runaway_part_that_was_heard_fails_the_job_at_its_bound(engines, ending):
    engine = ending(engines["preset"], None)
    speech = start(engine, prompt="Yes.", **FREE)
    while not speech.ended:
        engine.step([speech])
        speech.file.since(0)
    assert len(speech.codes) == most_frames("Yes.") - 1
    with pytest.raises(GenerationError, match=r"did not stop.*listener had heard"):
        engine.finish(speech)


@pytest.mark.parametrize("speed", [1, 0.5, 2])
def test_timestamps_are_where_each_sentence_lies_in_the_file(engines, ending, speed):
    engine = ending(engines["preset"], 10, 20, 5)
    fields = {"prompt": " ".join(SENTENCES), "timestamps": True, "speed": speed, "max_new_tokens": None}
    output = speak(engine, **fields).encode()
    edges = [0, 0.8 / speed, 2.4 / speed, round(soundfile.info(io.BytesIO(output.data)).duration, 3)]
    assert output.details["sentences"] == [
        {"text": text, "start": start, "end": end}
        for text, (start, end) in zip(SENTENCES, pairwise(edges), strict=True)
    ]
    assert edges[-1] == pytest.approx(2.8 / speed, abs=0.1)
