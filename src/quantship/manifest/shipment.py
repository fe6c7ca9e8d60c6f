"""What became of one repo."""

from typing import Literal

from pydantic import Field

from quantship.frozen import Frozen
from quantship.manifest.model import Manifest


class Shipment(Frozen):
    repo: str
    status: Literal["committed", "unchanged", "proposed", "held back"]
    url: str | None = None
    commit: str | None = None
    tag: str | None = None
    variants: tuple[str, ...] = ()
    """Those that the repo holds, or would with the pull request."""
    removed: tuple[str, ...] = ()
    reason: str | None = None
    """Why it was held back."""
    manifest: Manifest | None = Field(default=None, exclude=True)
