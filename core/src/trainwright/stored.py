"""The base class of records."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """An immutable record that is stored as JSON in the home, or sent to another machine."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)
