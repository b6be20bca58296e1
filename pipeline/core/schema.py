"""The base class of validated records, and the formatting of their validation errors."""

import re
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, ValidationError

# pydantic inserts these names of union members into an error's location. They are not keys of the user's file.
_UNION_MEMBER_PATTERN = re.compile(r"(function-\w+|literal|list|dict)\[")


class FrozenModel(BaseModel):
    """An immutable record that rejects unknown keys and non-finite numbers.

    A field whose stored key differs from its name declares that key as an alias, for example
    `min_score: Annotated[float, Field(alias="least_score")] = 0.3`. Python code uses the name, and files the alias.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )


def get_key_path(error_location: Sequence[int | str]) -> list[int | str]:
    """Convert the `loc` of a pydantic error to the keys and indices that lead to the value in the user's file."""
    return [part for part in error_location if not _UNION_MEMBER_PATTERN.match(str(part))]


def format_validation_error(error: ValidationError) -> str:
    """Name the first invalid field and its rule. The value is omitted, since it could be a secret."""
    first_error = error.errors()[0]
    key_path = get_key_path(first_error["loc"])
    dotted_path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key_path)
    field_name = dotted_path.lstrip(".") or "top level"
    rule = first_error["msg"].removeprefix("Value error, ")
    return f"{field_name}: {rule}"
