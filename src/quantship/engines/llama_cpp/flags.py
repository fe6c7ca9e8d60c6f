"""Reads llama-server's settings from a profile, and chooses the context size flags that it does not set."""

from dataclasses import replace

from quantship.api.fidelity import CacheTypes
from quantship.memory.layout import Workload
from quantship.recipe.profile import Profile
from quantship.serving.profiles import add_thinking_flags, sets_template_thinking
from quantship.serving.retrieval import MAX_TEXT_TOKENS
from quantship.serving.server import Needs, Traits, read_flag_template
from quantship.source.task import Retrieval

# Keyed by the flag's environment variable, without the LLAMA_ARG_ prefix.
_FLAGS = {
    "CTX_SIZE": ("--ctx-size", "-c"),
    "N_PARALLEL": ("--parallel", "-np"),
    "KV_UNIFIED_PER_SLOT": ("--kv-unified-per-slot",),
    "CHAT_TEMPLATE": ("--chat-template",),
    "CHAT_TEMPLATE_FILE": ("--chat-template-file",),
    "REASONING": ("--reasoning", "-rea"),
    "THINK_BUDGET": ("--reasoning-budget",),
    "UBATCH": ("--ubatch-size", "-ub"),
    "CACHE_TYPE_K": ("--cache-type-k", "-ctk"),
    "CACHE_TYPE_V": ("--cache-type-v", "-ctv"),
    "FLASH_ATTN": ("--flash-attn", "-fa"),
}
_PLACING = {
    "N_GPU_LAYERS": ("--n-gpu-layers", "--gpu-layers", "-ngl"),
    "TENSOR_SPLIT": ("--tensor-split", "-ts"),
    "SPLIT_MODE": ("--split-mode", "-sm"),
    "MAIN_GPU": ("--main-gpu", "-mg"),
    "DEVICE": ("--device", "-dev"),
    "OVERRIDE_TENSOR": ("--override-tensor", "-ot"),
    "CPU_MOE": ("--cpu-moe", "-cmoe"),
    "N_CPU_MOE": ("--n-cpu-moe", "-ncmoe"),
    "FIT": ("--fit", "-fit"),
    "RPC": ("--rpc",),
}
_LOSSY = {
    "CACHE_TYPE_K": _FLAGS["CACHE_TYPE_K"],
    "CACHE_TYPE_V": _FLAGS["CACHE_TYPE_V"],
    "ROPE_SCALING_TYPE": ("--rope-scaling",),
    "ROPE_SCALE": ("--rope-scale",),
    "ROPE_FREQ_BASE": ("--rope-freq-base",),
    "ROPE_FREQ_SCALE": ("--rope-freq-scale",),
    "YARN_ORIG_CTX": ("--yarn-orig-ctx",),
    "YARN_EXT_FACTOR": ("--yarn-ext-factor",),
    "YARN_ATTN_FACTOR": ("--yarn-attn-factor",),
    "YARN_BETA_SLOW": ("--yarn-beta-slow",),
    "YARN_BETA_FAST": ("--yarn-beta-fast",),
    "OVERRIDE_KV": ("--override-kv",),
}
LOSSY_FLAGS = tuple(word for name, flags in _LOSSY.items() for word in (f"LLAMA_ARG_{name}", *flags))
_DEFAULT_CACHE = CacheTypes("f16", "f16")
_DEFAULT_BATCH_TOKENS = 512
_UNIFIED = {"--kv-unified": True, "-kvu": True, "--no-kv-unified": False, "-no-kvu": False}


def read_setting(profile: Profile, name: str) -> str | None:
    return profile.value_of(*(_FLAGS | _PLACING)[name]) or profile.env.get(f"LLAMA_ARG_{name}")


def read_template_setting(profile: Profile) -> str | None:
    return read_setting(profile, "CHAT_TEMPLATE_FILE") or read_setting(profile, "CHAT_TEMPLATE")


def read_cache_types(profile: Profile) -> CacheTypes | None:
    """Return the profile's KV cache types, or None if they are llama.cpp's default."""
    cache = CacheTypes(
        *(read_setting(profile, name) or _DEFAULT_CACHE.keys for name in ("CACHE_TYPE_K", "CACHE_TYPE_V"))
    )
    return None if cache == _DEFAULT_CACHE else cache


def apply_profile(traits: Traits, profile: Profile) -> Traits:
    """Return a model's traits as the profile's context size and chat template change them."""
    traits = replace(traits, context_tokens=request_tokens(profile, traits.context_tokens))
    if traits.retrieval:
        return replace(traits, is_chat=False, can_see=False, chat_template=None)
    own_template = read_flag_template(read_template_setting(profile))
    is_chat = traits.is_chat or bool(own_template)
    return Traits(traits.context_tokens, is_chat, is_chat and traits.can_see, own_template or traits.chat_template)


def force_thinking(profile: Profile, *, has_reasoning_flag: bool = True) -> Profile | None:
    """Return the profile with thinking turned on, or None if it already sets thinking."""
    is_set = read_setting(profile, "REASONING") not in (None, "auto", "-1")
    if is_set or read_setting(profile, "THINK_BUDGET") == "0" or sets_template_thinking(profile):
        return None
    if has_reasoning_flag:
        return add_thinking_flags(profile, ("--reasoning", "on"))
    return add_thinking_flags(profile, ("--chat-template-kwargs", '{"enable_thinking": true}'))


def context_flags(profile: Profile, needs: Needs) -> list[object]:
    """Return the --ctx-size and --parallel flags that the profile does not set.

    Each slot gets its own KV cache. A unified cache is no faster on a CPU, and older forks have no flag for it.
    """
    has_size, has_slots = (read_setting(profile, name) is not None for name in ("CTX_SIZE", "N_PARALLEL"))
    slots = _read_number(profile, "N_PARALLEL") or needs.slots
    flags: list[object] = []
    if not has_size:
        flags += ["--ctx-size", needs.context_tokens * slots]
    # --parallel would divide the profile's context among the slots, which llama-server's default does not do.
    if not has_slots and not (has_size and slots > 1):
        flags += ["--parallel", slots]
    return flags


def retrieval_flags(model: Retrieval, profile: Profile, context_tokens: int | None) -> list[object]:
    """Return the flags that serve an embedding model or a reranker, with room for a whole text in one batch."""
    flags: list[object] = ["--embeddings" if model.task == "embedding" else "--reranking"]
    tokens = min(context_tokens or MAX_TEXT_TOKENS, MAX_TEXT_TOKENS)
    if tokens > _DEFAULT_BATCH_TOKENS and read_setting(profile, "UBATCH") is None:
        flags += ["--ubatch-size", tokens]
    return flags


def sets_placement(profile: Profile) -> bool:
    """Whether the profile itself decides which devices hold the model."""
    variables = {"CUDA_VISIBLE_DEVICES", *(f"LLAMA_ARG_{name}" for name in _PLACING)}
    return bool(variables & profile.env.keys()) or any(
        profile.value_of(*flags) is not None for flags in _PLACING.values()
    )


def disables_gpus(profile: Profile) -> bool:
    if profile.env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return True
    return read_setting(profile, "N_GPU_LAYERS") == "0" or read_setting(profile, "DEVICE") == "none"


def plan_workload(profile: Profile, needs: Needs) -> Workload:
    """Return the context, slots and cache types that the server will allocate memory for."""
    size, slots = _read_number(profile, "CTX_SIZE"), _read_number(profile, "N_PARALLEL") or needs.slots
    return Workload(
        -(-size // slots) if size else needs.context_tokens,
        slots,
        _read_number(profile, "UBATCH") or _DEFAULT_BATCH_TOKENS,
        *(read_cache_types(profile) or _DEFAULT_CACHE),
        read_setting(profile, "FLASH_ATTN") not in ("off", "0", "false", "disabled"),
        mtp=profile.speculative is not None and "mtp" in profile.speculative.method,
    )


def request_tokens(profile: Profile, trained_tokens: object) -> int | None:
    """Return the context length of one request. llama-server caps it at the model's training length."""
    size = _read_number(profile, "CTX_SIZE")
    if size and not _is_unified(profile):
        size //= _read_number(profile, "N_PARALLEL") or 1
    limits = (size, _read_number(profile, "KV_UNIFIED_PER_SLOT"), trained_tokens)
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _read_number(profile: Profile, name: str) -> int:
    """Read an integer setting from the profile. Return 0 if it is not set."""
    value = read_setting(profile, name) or ""
    return int(value) if value.isdecimal() else 0


def _is_unified(profile: Profile) -> bool:
    choices = [_UNIFIED[word] for word in profile.args if word in _UNIFIED]
    return choices[-1] if choices else profile.env.get("LLAMA_ARG_KV_UNIFIED") in ("1", "on", "true", "enabled")
