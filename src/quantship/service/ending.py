"""How a flow run ended, in a word that opens its state's message. A poll reads there whether to try again."""

from typing import Literal, get_args

from quantship.errors import ExitStatus, QuantshipError, ServiceError, UnreachableError
from quantship.manifest.release import Release

Ending = Literal["Passed", "Rejected", "Refused", "Failed", "Interrupted", "Cancelled"]
_BY_STATUS: dict[ExitStatus, Ending] = {
    ExitStatus.PASSED: "Passed",
    ExitStatus.REJECTED: "Rejected",
    ExitStatus.BAD_INPUT: "Refused",
    ExitStatus.FAILED: "Failed",
}
_BY_STATE: dict[str, Ending] = {"COMPLETED": "Passed", "CRASHED": "Interrupted", "CANCELLED": "Cancelled"}


def ending_of(result: Release | QuantshipError) -> Ending:
    errors = result.errors.values() if isinstance(result, Release) else [result]
    return (
        "Interrupted"
        if any(isinstance(error, ServiceError | UnreachableError) for error in errors)
        else _BY_STATUS[result.exit_status]
    )


def read_ending(state_type: str, message: str) -> Ending:
    return _BY_STATE.get(state_type) or next((w for w in get_args(Ending) if message.startswith(f"{w}: ")), "Failed")
