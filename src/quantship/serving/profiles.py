"""Derives the profiles with which the gate starts a second server: with thinking forced on, or without lossy flags."""

import re
from collections.abc import Collection

from quantship.recipe.profile import Profile, split_options
from quantship.recipe.serve import DEFAULT_PROFILE

_THINKING_OPTION = re.compile(r"""["'.](enable[_-])?thinking(["']\s*:|=|$)""")


def sets_template_thinking(profile: Profile) -> bool:
    return any(_THINKING_OPTION.search(word) for word in (*profile.args, *profile.env.values()))


def add_thinking_flags(profile: Profile, flags: tuple[str, ...]) -> Profile:
    name = "thinking" if profile.name == DEFAULT_PROFILE else f"{profile.name}-thinking"
    return profile.model_copy(update={"name": name, "args": (*profile.args, *flags)})


def remove_lossy_flags(profile: Profile, lossy: Collection[str]) -> Profile | None:
    """Return the profile without these flags and variables, or None if it has none of them."""
    options = split_options(profile.args)
    kept = (each for each in options if re.split(r"[=.]", each[0])[0].replace("_", "-") not in lossy)
    args = tuple(word for option in kept for word in option)
    env = {name: value for name, value in profile.env.items() if name not in lossy}
    if (args, env) == (profile.args, profile.env):
        return None
    return profile.model_copy(update={"name": "exact", "args": args, "env": env})
