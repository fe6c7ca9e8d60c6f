"""Tokenizes a context and its continuation as lm-eval does, for every engine alike."""

from collections.abc import Callable


def encode_pair(
    encode: Callable[[str], list[int]], context: str, continuation: str, max_tokens: int | None
) -> tuple[list[int], list[int]] | None:
    """Return both parts' tokens, without the start of a context that is too long. None if none of it would be left.

    `encode` adds the model's start token, if it has one.
    """
    # A space at the end of the context belongs to the next word's token.
    head = encode(context.rstrip())
    if not head:  # some token must come before the first one that is scored
        head = encode("\n")
        tail = encode(context + continuation)
    else:
        whole = encode(context + continuation)
        if len(whole) <= len(head):  # the continuation has merged into the context's last token
            head = whole[:-1]
        tail = whole[len(head) :]
    room = len(head) if max_tokens is None else max_tokens - len(tail)
    return (head[-room:], tail) if room > 0 and head and tail else None
