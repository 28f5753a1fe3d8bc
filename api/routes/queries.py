"""Query parameters that several routes share."""

from difflib import get_close_matches
from typing import Annotated

from fastapi import Query, Request

from inkmill.api.http.auth import Caller
from inkmill.api.service import service_of
from inkmill.infra.errors import BadRequest, Forbidden
from inkmill.infra.queue.quota import OPERATOR
from inkmill.pipeline.validation import shown

WithDestinations = Annotated[
    bool, Query(description="Also remove the destinations that still hold its files.")
]


def refuse_unknown_parameters(request: Request) -> None:
    """A filter that is misspelt or given twice must not be passed over: the answer would hold too much."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name not in known:
            nearest = get_close_matches(name.lower(), known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"It takes {', '.join(known) or 'none'}."
            message = f"This route has no parameter {shown(name)}. {hint}"
            raise BadRequest(message, param=name[:60], code="unknown_field")
        if len(request.query_params.getlist(name)) > 1:
            raise BadRequest(f"{name} is given more than once, but takes one value.", param=name)


async def chosen_owner(request: Request, caller: Caller, named: str | None) -> str:
    """The owner that `?owner=` names, by a key's id or label. Without it, the caller."""
    if named is None or named == caller.owner:
        return caller.owner
    if not caller.operator:
        raise Forbidden("owner is for operators. This key sees only what is its own.", param="owner")
    keyring = service_of(request).keyring
    if named == OPERATOR or await keyring.get(named):
        return named
    labelled = await keyring.labelled(named)
    if len(labelled) == 1:
        return labelled[0]
    problem = "no key has that id or label. GET /v1/keys lists them"
    if labelled:
        problem = f"several keys have that label. Give an id: {', '.join(labelled)}"
    raise BadRequest(f"owner is {shown(named)}, but {problem}.", param="owner", code="key_not_found")
