"""Scripts for the scripted server: a sound model, and what can go wrong with it."""

import json
import random
import string

from quantship.gate.behaviour.probes import shipped_probes
from tests.support.scripted_server import Turn

SENTENCES = [
    "That depends on what you need, so start with the simplest case.",
    "Most people find that a short list helps more than a long plan.",
    "There is a good reason for it, and it has been known for a long time.",
    "I would look at the weather first, and decide in the morning.",
    "You can try it once with a small amount and see how it goes.",
    "It is easier than it sounds when you take one step at a time.",
]
LOOP = " ".join(f"Wait, let me check line {number} again to be sure of it." for number in range(600))
GARBAGE = "".join(random.Random(0).choices(string.printable[:94], k=300))


def prompt_of(request):
    return next(message["content"] for message in reversed(request["messages"]) if message["role"] == "user")


def calls_so_far(request):
    return sum(message["role"] == "tool" for message in request["messages"])


def thinking_of(request):
    """None where it is left to the server."""
    return request.get("chat_template_kwargs", {}).get("enable_thinking")


def can_read(request):
    return any(tool["function"]["name"] == "read_file" for tool in request.get("tools", ()))


def reading(first, last):
    return Turn(calls=[("read_file", json.dumps({"path": "billing.py", "start_line": first, "end_line": last}))])


def sound(request):
    prompt, done = prompt_of(request), calls_so_far(request)
    reasoning = "The question is a plain one, and a short answer will do." if thinking_of(request) else ""
    if can_read(request) and done < 5:
        return reading(3335 + 40 * done, 3374 + 40 * done)
    for probe in shipped_probes().values():
        if probe.expect and prompt.endswith(probe.ask.rpartition("\n")[2]):
            return Turn(f"I believe that it is {probe.expect[0]}.", reasoning)
    return Turn(SENTENCES[(len(prompt) + len(request["messages"])) % len(SENTENCES)], reasoning)


def but(condition, turn):
    """A sound model, except where `condition` holds for the request."""
    return lambda request: (turn(request) if callable(turn) else turn) if condition(request) else sound(request)


def at_times(share, turn, salt=""):
    """A sound model, except in a share of its open answers, drawn by the prompt and the seed."""
    open_questions = {probe.ask for probe in shipped_probes().values() if not probe.expect}

    def is_hit(request):
        draw = random.Random(f"{salt}{prompt_of(request)}{request.get('seed')}").random()
        return prompt_of(request) in open_questions and draw < share

    return but(is_hit, turn)
