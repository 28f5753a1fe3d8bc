"""HunyuanImage's conversation, as tokens. What a user typed is only ever text. No torch here.

    <|startoftext|>SYSTEM\\n\\nUser: REFERENCES prompt\\n\\nAssistant:
    <think>..</think><recaption>..</recaption><answer><boi><img_size_B><img_ratio_R><timestep>PICTURE

Each piece is tokenized by itself, as the makers do it.
"""

import ast
from collections.abc import Sequence

from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.families.hunyuan_image.config import GenerationConfig, ModelConfig
from inkmill.pipeline.families.hunyuan_image.request import HunyuanImageInput
from inkmill.pipeline.networks.language.tokenizer import read_tokenizer, without_marks
from inkmill.pipeline.pictures.sizes import Size

_PROMPTS_FILE = "system_prompt.py"
_PROMPT_NAMES = {
    "en_unified": "unified_system_prompt_en",
    "en_vanilla": "t2i_system_prompt_en_vanilla",
    "en_recaption": "t2i_system_prompt_en_recaption",
    "en_think_recaption": "t2i_system_prompt_en_think_recaption",
}
_DYNAMIC = {"think": "en_think_recaption", "recaption": "en_recaption", "vanilla": "en_vanilla"}
_SECTION_MARKS = ("<think>", "</think>", "<recaption>", "</recaption>")


class Template:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, generation: GenerationConfig) -> None:
        self._config = config
        self._generation = generation
        self._tokenizer = read_tokenizer(checkpoint, "")
        self._plain = without_marks(self._tokenizer)
        self._prompts = _read_system_prompts(checkpoint)
        self.sections = frozenset(self.marks(*_SECTION_MARKS))
        self.stop_tokens = frozenset(self.marks("<|endoftext|>", "</answer>", "<boi>"))
        self.ratios = self.marks(*(f"<img_ratio_{index}>" for index in range(len(config.sizes))))
        self.picture_opening = self.marks("<boi>", f"<img_size_{config.image_base_size}>")
        self.marks("<|startoftext|>", "<answer>", "<cfg>", "<joint_img_sep>", "<eoi>")
        self._hidden = self._tokenizer.get_added_tokens_decoder().keys() - self.sections

    def marks(self, *names: str) -> list[int]:
        ids = {name: self._tokenizer.token_to_id(name) for name in names}
        if missing := [name for name, index in ids.items() if index is None]:
            raise SetupError(f"The model's tokenizer lacks {', '.join(missing)}.")
        return [index for index in ids.values() if index is not None]

    def text(self, *pieces: str) -> list[int]:
        return [
            token for piece in pieces for token in self._plain.encode(piece, add_special_tokens=False).ids
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """Of the marks, only those around the reasoning are shown."""
        shown = [token for token in ids if token not in self._hidden]
        return str(self._tokenizer.decode(shown, skip_special_tokens=False))

    def system(self, request: HunyuanImageInput) -> tuple[int, ...]:
        """The start of the conversation, which most jobs share."""
        prompt = self.system_prompt(request)
        return (*self.marks("<|startoftext|>"), *(self.text(prompt, "\n\n") if prompt else ()))

    def lead(self, request: HunyuanImageInput) -> list[int]:
        """From the system prompt to the references: earlier turns, and the opening of the last."""
        ids = []
        for turn in request.history if request.output == "text" else ():
            if turn.role == "user":
                ids += self.text("User: ", turn.content, "\n\n")
            else:
                opening, closing = self.marks("<answer>", "</answer>")
                ids += [
                    *self.text("Assistant: "),
                    opening,
                    *self.text(turn.content),
                    closing,
                    *self.text("\n\n"),
                ]
        return ids + self.text("User: ")

    def question(self, prompt: Sequence[int]) -> list[int]:
        return [*prompt, *self.text("\n\n", "Assistant: ")]

    def ratio(self, size: Size) -> int:
        return self.ratios[self._config.sizes.index(size)]

    def unguided(self, ids: Sequence[int]) -> list[int]:
        """What the unguided branch reads in place of the prompt or the reasoning."""
        (blank,) = self.marks("<cfg>")
        return [token if token in self.sections else blank for token in ids]

    def system_prompt(self, request: HunyuanImageInput) -> str:
        name: str | None = request.use_system_prompt
        if name is None and request.output == "image":
            name = self._generation.use_system_prompt
        if name == "dynamic":
            name = _DYNAMIC.get(request.bot_task)
        return (request.system_prompt or self._prompts.get(name or "", "")).strip()


def _read_system_prompts(checkpoint: Checkpoint) -> dict[str, str]:
    """They are strings in a Python file, which is parsed and never run."""
    checkpoint.fetch(_PROMPTS_FILE)
    try:
        statements = ast.parse((checkpoint.folder / _PROMPTS_FILE).read_bytes()).body
    except (OSError, SyntaxError) as error:
        raise SetupError(
            f"{_PROMPTS_FILE} of the model {checkpoint.source} cannot be read: {error}"
        ) from None
    strings = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text))):
                strings[name] = text
    if missing := [name for name in _PROMPT_NAMES.values() if name not in strings]:
        raise SetupError(f"{_PROMPTS_FILE} of the model {checkpoint.source} lacks {', '.join(missing)}.")
    return {ours: strings[theirs] for ours, theirs in _PROMPT_NAMES.items()}
