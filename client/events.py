"""Turns a job's server-sent events into records."""

import base64
import json

from inkmill.client.errors import APIError
from inkmill.client.records import Event, Job, Json, Preview, Progress, Text


class EventReader:
    """Parses one job's stream. It splits bytes, because text may hold Unicode's other line breaks."""

    def __init__(self) -> None:
        self._text = ""
        self.rejoin()

    def rejoin(self) -> None:
        """Drop the half of an event that a broken connection left."""
        self._rest = b""
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[Event]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        events = []
        for line in lines:
            name, _, value = line.removesuffix(b"\r").partition(b":")
            if name == b"event":
                self._name = value.strip()
            elif name == b"data":
                self._data.append(value)
            elif not line.strip() and self._data:
                events.append(self._event(self._name.decode(), json.loads(b"\n".join(self._data))))
                self._name, self._data = b"", []
        return [event for event in events if event is not None]

    def _event(self, name: str, data: Json) -> Event | None:
        if name == "progress":
            return Progress.parse(data)
        if name == "preview":
            header, _, letters = data["url"].partition(";base64,")
            return Preview(
                data["index"], data["step"], header.removeprefix("data:"), base64.b64decode(letters)
            )
        if name == "text" and data["text"] != self._text:  # a new connection starts with all the text again
            before, self._text = self._text, data["text"]
            return Text(self._text, self._text.removeprefix(before), not self._text.startswith(before))
        if name == "done":
            return Job.parse(data)
        if name == "error":
            error = data["error"]
            raise APIError(error["message"], data["status"], error["code"], error["param"])
        return None
