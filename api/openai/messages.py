"""Turns a chat's messages into a model's fields."""

import re
from collections.abc import Collection, Sequence

from pydantic import BaseModel, JsonValue, field_validator

from inkmill.api.openai.forms import Fields
from inkmill.infra.errors import BadRequest
from inkmill.pipeline.validation import shown

_SYSTEM_ROLES = ("system", "developer")
_MARKDOWN_PICTURE = re.compile(r"!\[[^\[\]]{0,200}\]\((data:image/[\w.+-]{1,20};base64,[\w+/=]*+)\)")


class Message(BaseModel):
    role: str
    content: list[dict[str, JsonValue]] = []
    images: JsonValue = None  # where LiteLLM keeps the pictures of an answer

    @field_validator("content", mode="before")
    @classmethod
    def _text_is_one_part(cls, content: object) -> object:
        parts = [content] if isinstance(content, str) else content or []
        return [{"text": p} if isinstance(p, str) else p for p in parts] if isinstance(parts, list) else parts

    def pictures(self) -> list[JsonValue]:
        """Return the message's pictures, including those that an earlier answer gave as Markdown."""
        found: list[JsonValue] = []
        for part in self.content:
            if isinstance(text := part.get("text"), str):
                found += _MARKDOWN_PICTURE.findall(text)
            elif picture := _picture_in(part):
                found.append(picture)
        if not found and self.role == "assistant" and isinstance(self.images, list):
            return self.images
        return found


def markdown(urls: Sequence[str]) -> str:
    return "\n\n".join(f"![image]({url})" for url in urls)


def read_messages(
    messages: Sequence[Message], usable: Collection[str], kind: str, has_references: bool
) -> tuple[Fields, list[str]]:
    """Return the fields for a job that makes `kind`, and warnings about the messages that were ignored.

    `has_references` says that the request names pictures outside its messages.
    """
    last = max((place for place, message in enumerate(messages) if message.role == "user"), default=None)
    if last is None:
        raise BadRequest('messages has none with the role "user".', param="messages")
    system: list[str] = []
    history: list[JsonValue] = []
    images: list[JsonValue] = []
    unused = []
    keeps_history = kind == "text" and "history" in usable
    for place, message in enumerate(messages):
        if place == last:
            prompt = _read(message, place, images)
        elif message.role in _SYSTEM_ROLES and "system_prompt" in usable:
            system.append(_read(message, place, images))
        elif message.role in ("user", "assistant") and place < last and keeps_history:
            if text := _read(message, place, images):
                history.append({"role": message.role, "content": text})
        else:
            unused.append(place)
    if unused and kind == "text":
        param = f"messages[{unused[0]}]"
        role = shown(messages[unused[0]].role)
        raise BadRequest(f"{param} has the role {role}, which this model cannot read there.", param=param)
    warnings = _ignored(unused, len(messages))
    is_follow_up = kind == "image" and not images and not has_references
    if is_follow_up and (earlier := _latest_pictures(messages[:last])):
        place, images = earlier
        if "images" not in usable:
            raise BadRequest(
                f"messages[{place}] holds a picture, but this model cannot edit. "
                "Name one that can, or begin a new conversation to draw from nothing.",
                param=f"messages[{place}]",
            )
        warnings = [
            f"This edits the picture in messages[{place}], and uses no earlier words. "
            "To draw from nothing, begin a new conversation."
        ]
    more: Fields = {"images": images, "system_prompt": "\n\n".join(system), "history": history}
    return {"prompt": prompt, **{name: value for name, value in more.items() if value}}, warnings


def _latest_pictures(messages: Sequence[Message]) -> tuple[int, list[JsonValue]] | None:
    """Find the last message that has pictures. Of an answer with several, only the first is taken."""
    for place, message in reversed(list(enumerate(messages))):
        if pictures := message.pictures():
            return place, pictures[:1] if message.role == "assistant" else pictures
    return None


def _ignored(unused: Sequence[int], total: int) -> list[str]:
    if not unused:
        return []
    if len(unused) == total - 1:
        return ["Only the last user message was used."]
    others = f" and {len(unused) - 1:,} more were" if len(unused) > 1 else " was"
    return [f"messages[{unused[0]}]{others} ignored."]


def _read(message: Message, place: int, images: list[JsonValue]) -> str:
    """Return the message's text, and add its pictures to `images`."""
    texts = []
    for index, part in enumerate(message.content):
        if isinstance(text := part.get("text"), str):
            texts.append(_MARKDOWN_PICTURE.sub("", text))
        elif not _picture_in(part):
            param = f"messages[{place}].content[{index}]"
            fault = f"{param} has the type {shown(part.get('type'))}, but should hold text or an image_url."
            raise BadRequest(fault, param=param)
    images += message.pictures()
    return " ".join(texts)


def _picture_in(part: dict[str, JsonValue]) -> JsonValue:
    if isinstance(file := part.get("file"), dict):
        return file.get("file_data") or file
    return part.get("image_url") or part.get("image")
