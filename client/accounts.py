"""The flows for keys and usage."""

from datetime import date
from typing import TypedDict

from inkmill.client.records import ApiKey, Priority, Usage
from inkmill.client.transport import Flow, Transport, path_to


class Limits(TypedDict, total=False):
    """A key's limits. 0 or None means no limit."""

    max_waiting: int | None
    max_running: int | None
    per_minute: int | None
    monthly_gpu_seconds: float | None
    max_priority: Priority


class AccountFlows(Transport):
    def usage(
        self, first: date | str | None, last: date | str | None, owner: str | None
    ) -> Flow[list[Usage]]:
        query = {"from": _day(first), "to": _day(last), "owner": owner}
        listing = yield from self._json(self._request("GET", "/v1/usage", query=query))
        return [Usage.parse(row) for row in listing["data"]]

    def me(self) -> Flow[ApiKey]:
        return ApiKey.parse((yield from self._json(self._request("GET", "/v1/me"))))

    def keys(self) -> Flow[list[ApiKey]]:
        listing = yield from self._json(self._request("GET", "/v1/keys"))
        return [ApiKey.parse(key) for key in listing["data"]]

    def create_key(self, label: str, operator: bool, limits: Limits) -> Flow[ApiKey]:
        request = self._request("POST", "/v1/keys", body={"label": label, "operator": operator, **limits})
        return ApiKey.parse((yield from self._json(request, repeatable=False)))

    def change_key(self, key: ApiKey | str, label: str | None, limits: Limits) -> Flow[ApiKey]:
        request = self._request("PATCH", path_to("keys", key), body={"label": label, **limits})
        return ApiKey.parse((yield from self._json(request)))

    def rotate_key(self, key: ApiKey | str) -> Flow[ApiKey]:
        request = self._request("POST", f"{path_to('keys', key)}/rotate")
        return ApiKey.parse((yield from self._json(request, repeatable=False)))

    def revoke_key(self, key: ApiKey | str, erase: bool) -> Flow[None]:
        yield from self._send(self._request("DELETE", path_to("keys", key), query={"erase": int(erase)}))


def _day(day: date | str | None) -> str | None:
    return f"{day:%Y-%m-%d}" if isinstance(day, date) else day
