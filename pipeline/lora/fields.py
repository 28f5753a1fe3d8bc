"""How a job names a LoRA."""

from pydantic import Field

from inkmill.pipeline.declared import Declaration


class Lora(Declaration):
    name: str = Field(min_length=1, max_length=200, description="One of the names on the model's card.")
    scale: float = Field(1.0, ge=-10, le=10, description="Its strength.")
