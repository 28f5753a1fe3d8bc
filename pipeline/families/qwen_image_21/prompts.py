"""What we say to the model on a user's behalf."""

from inkmill.pipeline.diffusion.fields import Request

SYSTEM_PROMPT = "Comprehend and analyze the provided prompt."

# The model has no switch for transparency. These are the sentences that it was trained to answer.
_CLEAR_BEFORE = "This is an RGBA image with transparency."
_CLEAR_AFTER = "The image has alpha channel and the background is transparent."

_RECAPTION = (
    "You write prompts for an image model. Rewrite the user's request as one paragraph that describes the "
    "finished picture: its subject, composition, light, colour and style. Keep everything that the user "
    "asked for, and any text that must appear in the picture exactly as written, in quotes. If pictures are "
    "attached, the request is an edit: say what changes and what stays. Write in the user's language."
)
_SYSTEM = {
    "recaption": f"{_RECAPTION} Reply with the prompt alone.",
    "think": f"{_RECAPTION} First reason between <think> and </think>, and then give the prompt alone.",
}


def with_transparency(prompt: str) -> str:
    described = prompt.strip().removeprefix(_CLEAR_BEFORE).removesuffix(_CLEAR_AFTER).strip()
    if described[-1:].isalnum():
        described += "."
    return " ".join(filter(None, (_CLEAR_BEFORE, described, _CLEAR_AFTER)))


def conversation(request: Request) -> list[tuple[str, str]]:
    """The roles and texts that a rewrite or an answer follows."""
    answering = request.output == "text"
    default = "" if answering else _SYSTEM[request.rewrite or "recaption"]
    system = default if request.system_prompt is None else request.system_prompt
    history = [(turn.role, turn.content) for turn in request.history if answering]
    return [*([("system", system)] if system else []), *history, ("user", request.prompt)]


def after_thinking(text: str) -> str:
    """The text that follows the model's reasoning. It is empty if the reasoning was cut short."""
    answer = text.rpartition("</think>")[2].strip()
    return "" if answer.startswith("<think>") else answer
