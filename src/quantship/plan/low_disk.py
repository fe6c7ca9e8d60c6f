"""Which files low-disk mode may delete, and when. The release and its plan follow the same rules."""

from quantship.plan.request import Request
from quantship.variant.names import BASELINE, CHECKPOINT_VARIANTS, NVFP4, NVFP4_GGUF


def stays(request: Request, variant: str) -> bool:
    """The other variants are made from these, or held against them, to the end."""
    return variant in (BASELINE, request.recipe.gate.reference)


def family(variant: str) -> set[str]:
    """The names of an export and its repack, whose files go when the last of them that was asked for is uploaded."""
    export = NVFP4 if variant == NVFP4_GGUF else variant
    return {export, f"{export}_GGUF"} if export in CHECKPOINT_VARIANTS else {variant}
