from types import SimpleNamespace

import pytest

from quantship.recipe.gate import GateSettings
from quantship.serving.dialect import CHAT
from quantship.serving.reply import Reply
from quantship.stages.behaviour.asking import Asker


@pytest.mark.parametrize(("ending", "limits"), [("assistant\n<think>\n", [24, 4120]), ("<think></think>", [24])])
def test_reasoning_that_the_template_opened_is_given_room(ending, limits):
    asked = []

    def reply(_route, request):
        asked.append(request["max_tokens"])
        facts = {"reasoning": "", "prompt_tokens": 9, "status": 200, "error": None, "stalled": False}
        return Reply(content="Let me see", finish_reason="length", **facts)

    client = SimpleNamespace(reply=reply, post=lambda route, body: {"tokens": [1, 2], "prompt": ending})
    Asker(client, GateSettings(), None).request_reply(CHAT, {"messages": []}, 24)
    assert asked == limits
