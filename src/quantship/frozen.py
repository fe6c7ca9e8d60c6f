from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """Immutable data that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
