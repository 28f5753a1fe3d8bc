"""The flows for keys and usage."""

from datetime import date
from typing import TypedDict, Unpack

from inkmill.client.records import ApiKey, Priority, Usage
from inkmill.client.transport import Flow, Transport, path_to


class Limits(TypedDict, total=False):
    """A key's limits. 0 or None means no limit."""

    max_waiting: int | None
    max_running: int | None
    per_minute: int | None
    monthly_gpu_seconds: float | None
    max_stored_bytes: int | None
    max_priority: Priority


class AccountFlows(Transport):
    def usage(
        self, first: date | str | None = None, last: date | str | None = None, *, owner: str | None = None
    ) -> Flow[list[Usage]]:
        """Return usage by UTC day, key and model, by default for this month. An operator sees every key's."""
        query = {"from": _day(first), "to": _day(last), "owner": owner}
        listing = yield from self._json(self._request("GET", "/v1/usage", query=query))
        return [Usage.parse(row) for row in listing["data"]]

    def me(self) -> Flow[ApiKey]:
        """Return the key in use, with its limits."""
        return ApiKey.parse((yield from self._json(self._request("GET", "/v1/me"))))

    def keys(self) -> Flow[list[ApiKey]]:
        """List every key. This and the other methods for keys need an operator's rights."""
        keys: list[ApiKey] = []
        cursor = None
        while True:
            page = yield from self._json(self._request("GET", "/v1/keys", query={"cursor": cursor}))
            keys += map(ApiKey.parse, page["data"])
            if not (cursor := page.get("next")):
                return keys

    def create_key(self, label: str, *, operator: bool = False, **limits: Unpack[Limits]) -> Flow[ApiKey]:
        """Make a key, whose secret is the result's `key`. It is not retried, which could make a second."""
        request = self._request("POST", "/v1/keys", body={"label": label, "operator": operator, **limits})
        return ApiKey.parse((yield from self._json(request, repeatable=False)))

    def change_key(
        self, key: ApiKey | str, *, label: str | None = None, **limits: Unpack[Limits]
    ) -> Flow[ApiKey]:
        """Change a key's label or limits. A limit that is left out stays, and 0 lifts one."""
        request = self._request("PATCH", path_to("keys", key), body={"label": label, **limits})
        return ApiKey.parse((yield from self._json(request)))

    def rotate_key(self, key: ApiKey | str) -> Flow[ApiKey]:
        """Give a key a new secret, and keep its id, jobs and usage. It is not retried."""
        request = self._request("POST", f"{path_to('keys', key)}/rotate")
        return ApiKey.parse((yield from self._json(request, repeatable=False)))

    def revoke_key(self, key: ApiKey | str, *, erase: bool = False) -> Flow[None]:
        """Refuse a key from now on. With `erase`, also erase all its jobs and files."""
        yield from self._send(self._request("DELETE", path_to("keys", key), query={"erase": int(erase)}))


def _day(day: date | str | None) -> str | None:
    return f"{day:%Y-%m-%d}" if isinstance(day, date) else day
