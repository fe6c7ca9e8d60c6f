"""The commands that one of our recipes can give vLLM."""

from collections.abc import Iterator, Sequence

from quantship.lint.combination import Combination, Option, Variable
from quantship.profile.options import split_options
from quantship.profile.profile import Profile, applies, profiles_for, without_speculation
from quantship.recipe.load import KeyPath
from quantship.recipe.model import Recipe
from quantship.recipe.serve import EngineServing, Flags
from quantship.variant.names import BASELINE, CHECKPOINT_VARIANTS, canonical_name

OTHER_TARGET = "any other"
_SECTION = ("serve", "vllm")


def served_variants(recipe: Recipe) -> list[str]:
    """One that only a condition names counts too, since --quant can add it. A recipe of GGUFs alone has none."""
    serving = recipe.serve.vllm
    conditions = [mode.variants for mode in serving.speculative.values()] + [o.variants for o in serving.overrides]
    named = {canonical_name(name) for names in [recipe.variants or CHECKPOINT_VARIANTS, *conditions] for name in names}
    checkpoints = [name for name in CHECKPOINT_VARIANTS if name in named]
    return [BASELINE, *checkpoints] if checkpoints or "vllm" in recipe.serve.model_fields_set else []


def named_targets(recipe: Recipe) -> list[str | None]:
    """None is a machine that the recipe does not name."""
    in_overrides = (target for override in recipe.serve.vllm.overrides for target in override.targets)
    return [*dict.fromkeys([*recipe.targets, *in_overrides, *recipe.vllm.by_target]), None]


def combinations(serving: EngineServing, variants: Sequence[str], target: str | None) -> Iterator[Combination]:
    for variant in variants:
        profiles = list(profiles_for(serving, variant, target))
        # The gate starts these too, to compare answers.
        plain = {profile.features for profile in profiles if not profile.speculative}
        profiles += [without_speculation(serving, p, variant, target) for p in profiles if p.features not in plain]
        for profile in profiles:
            yield _combination(serving, profile, variant, target)


def _combination(serving: EngineServing, profile: Profile, variant: str, target: str | None) -> Combination:
    mode = profile.speculative.mode if profile.speculative else None
    parts: dict[KeyPath, Flags] = {_SECTION: serving}
    parts |= {(*_SECTION, "features", name): serving.features[name] for name in profile.features}
    if mode:
        parts[*_SECTION, "speculative", mode] = serving.speculative[mode]
    parts |= {
        (*_SECTION, "overrides", str(position)): override
        for position, override in enumerate(serving.overrides)
        if applies(override, variant, target, mode)
    }
    options = [Option(words, (*key, "args")) for key, part in parts.items() for words in split_options(part.args)]
    if profile.speculative:
        here = (*_SECTION, "speculative", profile.speculative.mode)
        json_keys: dict[str, KeyPath] = {"method": (*here, "method")}
        json_keys |= {
            name: (*key, "options", name) for key, part in parts.items() for name in getattr(part, "options", ())
        }
        options.append(Option(profile.speculative.vllm_args(), here, json_keys))
    env = {
        name: Variable(value, (*key, "env", name)) for key, part in parts.items() for name, value in part.env.items()
    }
    choices = {"variant": variant, "target": target or OTHER_TARGET, "profile": profile.name}
    return Combination(choices, tuple(options), env)
