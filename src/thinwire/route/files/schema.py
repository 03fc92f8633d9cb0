"""Turn pydantic's findings into our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from thinwire.errors import InputError


@contextmanager
def validating() -> Iterator[None]:
    """Report the first fault by its place, such as `link 3, rate`."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        steps = (f" {key + 1}" if isinstance(key, int) else f", {key!r}" for key in fault["loc"])
        place = "".join(steps).lstrip(", ")
        raise InputError(f"{place}: {fault['msg']}" if place else fault["msg"]) from None
