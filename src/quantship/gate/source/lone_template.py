"""Judges an engine's prompts where there is no source: by what any chat template has to do."""

import re
from collections.abc import Iterator

from quantship.gate.report import Finding
from quantship.gate.source.observed import Observed, Prompt
from quantship.gate.source.quotes import quoted
from quantship.gate.source.samples import SEVERAL_TURNS, SINGLE_TURN, Conversation, samples
from quantship.gate.source.template import Flaw, grouped

_ROLE = re.compile(r"assistant|model|bot|gpt", re.IGNORECASE)
_LOSES = "The prompt loses part of the conversation"


def judge_lone_template(observed: Observed) -> Iterator[Finding]:
    conversations = samples().conversations
    flaws = {name: flaw for name, prompt in observed.prompts.items() if (flaw := _flaw(conversations[name], prompt))}
    if not flaws.keys() & {SINGLE_TURN, SEVERAL_TURNS} and (flaw := _missing_header(observed)):
        flaws[SINGLE_TURN] = flaw
    return grouped(flaws, "Put the source's template back.")


def _flaw(conversation: Conversation, prompt: Prompt) -> Flaw | None:
    """Sound templates refuse or ignore system messages and tools."""
    if prompt.refusal:
        is_required = conversation.is_plain and not conversation.contents("system")
        return Flaw("error" if is_required else "warning", "The chat template fails", prompt.refusal)
    place = 0
    for content in conversation.contents("user", "assistant"):
        # Some templates repeat or move the system message and the tools, but none the turns.
        if (place := prompt.text.find(content, place)) < 0:
            return Flaw("error", _LOSES, f"it lacks {quoted(content[:60])}, or has it out of turn")
    knows_tools = any(tool["function"]["name"] in prompt.text for tool in conversation.tools)
    wanted = conversation.contents("system", "tool") if knows_tools else conversation.contents("system")
    lost = [piece for piece in wanted if piece not in prompt.text]
    return Flaw("warning", _LOSES, f"it lacks {quoted(lost[0][:60])}") if lost else None


def _missing_header(observed: Observed) -> Flaw | None:
    """The history shows what this template puts before an answer, and what before a question."""
    if not observed.prompts.keys() >= {SINGLE_TURN, SEVERAL_TURNS}:
        return None
    question, answer, second = samples().conversations[SEVERAL_TURNS].contents("user", "assistant")
    single, several = observed.prompts[SINGLE_TURN].text, observed.prompts[SEVERAL_TURNS].text
    ending = single.rpartition(question)[2].strip()
    before_answer, _, rest = several.partition(question)[2].partition(answer)
    before_answer, before_question = before_answer.strip(), rest.partition(second)[0].strip()
    # What follows the role's name may be left to the model, and some templates name no role.
    stops_short = before_answer.startswith(ending) and _ROLE.search(before_answer) and not _ROLE.search(ending)
    if stops_short or ending == before_question != before_answer:
        evidence = f"it ends with {quoted(ending[-60:])}, and earlier answers follow {quoted(before_answer[-60:])}"
        return Flaw("error", "The prompt does not open the assistant's turn", evidence)
    return None
