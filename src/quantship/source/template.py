"""The refusal of a chat template that does not end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from quantship.errors import InputError, ToolError
from quantship.toolchains.scripts.time_limit import SECONDS


@contextmanager
def refusing_an_endless_template(model: str) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        if str(signal.strsignal(signal.SIGPROF)) not in error.cause:
            raise
        cause = f"The chat template of {model} was stopped after {SECONDS} s on one conversation."
        raise InputError(cause, "Mend its loops, in chat_template.jinja or tokenizer_config.json.") from error
