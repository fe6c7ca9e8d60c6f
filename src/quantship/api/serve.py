"""The question from which an engine works out a server's command, with no weights on disk, and its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantship.api.fit import SizedModel
from quantship.core.errors import QuantshipError
from quantship.core.machine import Machine
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile
from quantship.serving.server import Needs, Traits


@dataclass(frozen=True)
class ServeQuestion:
    """`plan` fills this in from the source's headers, and a server from its files."""

    model: SizedModel | None
    """None if the sizes of the layers are unknown."""
    traits: Traits
    """The model's own, before the profile's flags change them."""
    profile: Profile
    recipe: Recipe
    machine: Machine
    needs: Needs | None
    """None for `quantship serve`, which gets none of the gate's flags."""
    draft: str | None = None
    """The draft model's path, or in a plan its name."""
    draft_bytes: int = 0
    projector: str | None = None
    """The vision tower's path, or in a plan its name, if it is in a file of its own."""
    projector_bytes: int = 0


@dataclass(frozen=True)
class ServeCommand:
    """A server's flags and variables, without the model's path, its served name, the address and scratch files."""

    args: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    obstacle: QuantshipError | None = None
    """Why this server would not start on the machine. The plan then does without it, or refuses."""
    warnings: tuple[str, ...] = ()
    exceeds_memory: bool = False
    """As `FileAccess.exceeds_memory`: such a baseline is not served, and only its logits are computed."""
