"""Chooses the model for a request on one of OpenAI's routes."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from inkmill.api.openai.forms import Fields
from inkmill.api.openai.translation import Served, Translation
from inkmill.api.service import Service
from inkmill.infra.errors import BadRequest
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.validation import shown

_OPENAI_MODELS = ("dall-e", "gpt-image", "chatgpt-image", "tts-1", "gpt-4o-mini-tts")


def candidates(service: Service, fields: Fields, kinds: Sequence[str]) -> list[Served]:
    """Take `model` out of `fields`. No name, or one of OpenAI's, means any that makes one of `kinds`."""
    name = fields.pop("model", None)
    if not isinstance(name, str | None):
        raise BadRequest(f"model is {shown(name)}, but should be a model's name.", param="model")
    served = [Served(each, model.input_type, _note(service, each)) for each, model in service.models.items()]
    served.sort(key=lambda model: model.name in service.models.failed)
    able = [model for model in served if set(kinds) & set(model.makes)]
    found = able or served
    if name and (name in service.models or not name.lower().startswith(_OPENAI_MODELS)):
        found = [Served(name, service.models.choose(name)[1].input_type)]
    if not set(kinds) & set(found[0].makes):
        offer = f"No model on this server does.{_failures(service)}"
        if able:
            offer = f"Use {', '.join(model.name for model in able)}."
        message = f"model is {shown(found[0].name)}, which makes no {' or '.join(kinds)}. {offer}"
        raise BadRequest(message, param="model", code="wrong_model")
    return found


def _note(service: Service, name: str) -> str:
    if len({*service.models, *service.models.sharing}) == 1:
        return ""
    return f" The request went to the model {name}.{_failures(service)}"


def _failures(service: Service) -> str:
    return "".join(f" The model {name} failed to load." for name in service.models.not_loaded)


def first_able(
    service: Service, models: Sequence[Served], translate: Callable[[Served], Translation]
) -> Translation:
    """Translate the request for the first model that accepts it.

    If none does, it is translated for the one that lacks the fewest of its fields, whose refusal says most.
    """
    refused = []
    for model in models if len(models) > 1 else ():
        with suppress(BadRequest, InputError):
            translation = translate(model)
            refused.append((len(translation.input.keys() - model.usable), translation))
            service.models[model.name].parse(translation.input)
            return translation
    if refused:
        return min(refused, key=lambda pair: pair[0])[1]
    try:
        return translate(models[0])
    except (BadRequest, InputError) as error:
        error.args = (f"{error}{models[0].note}",)
        raise
