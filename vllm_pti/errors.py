"""The one exception that users are meant to read."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel


class PTIError(ValueError):
    """Bad input or configuration. The message names the cause, and `field` where it lies."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def parse[Model: BaseModel](model: type[Model], data: Any, root: str) -> Model:
    """Validates `data`, and reports the first fault by its dotted path from `root`."""
    from pydantic import ValidationError  # Not at the top: it would double the time of --help.

    try:
        return model.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(filter(None, [root, *map(str, fault["loc"])]))
        cause = fault["msg"]
        if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
            cause = f"unknown key; the keys are {', '.join(model.model_fields)}"
        raise PTIError(f"{field}: {cause}" if field else cause, field or None) from None
