"""Control tokens and tokenizer markers in the text, and a model that goes on to write the user's turn."""

import re

from quantship.gate.symptoms.context import Context, request_for
from quantship.gate.symptoms.stretches import clusters
from quantship.gate.symptoms.symptom import Symptom, excerpt

_CONTROL_TOKEN = re.compile(
    r"""(?=[<\[\]◁])(?:
    <[|\uff5c][\w▁:|/.-]{3,48}>|<[|\uff5c][\w▁\ ]{1,48}\uff5c>|<\w{3,24}\|>
    |</?(?:s|bos|eos|pad|unk|sop|eop|think|tool_response|(?:start|end|begin|beginning)_of_\w{1,16})>|<</?SYS>>
    |<(?:unused|SPECIAL_|extra_id_|reserved_|dummy|pad_?)\d{1,6}>|</?(?:seed|mm):\w{1,24}>|<(?:fim|file)_[a-z]{3,9}>
    |<endoftext>|<0x[0-9A-F]{2}>|◁/?think▷|\]~!?b[\[\]]|\[e~\[
    |\[/?(?:INST|SYSTEM_PROMPT|THINK|TOOL_RESULTS|AVAILABLE_TOOLS)\]
    |\[(?:PAD\d{0,6}|UNK|CLS|SEP|[gs]MASK|UNK_BYTE_\w+|control_\d+)\]
    )""",
    re.VERBOSE,
)
_ABOUT_TEMPLATES = re.compile(
    r"(?:special|control|stop|end|eos|bos|pad|padding|reserved|unknown|sequence|text|turn)[ _]token|chatml"
    r"|(?:chat|prompt|instruct\w*) ?_?(?:template|format)|end.of.(?:turn|text|seq)|stop (?:seq|string)"
    r"|特殊(?:标记|令牌|符号|トークン)"
)
# A talk of tokenizing explains a token that stands apart, but none that hangs on the end of a sentence.
_ABOUT_TOKENS = re.compile(
    _ABOUT_TEMPLATES.pattern + r"|tokeni[sz]|sentencepiece|\bbpe\b|\bbert\b|stop word|分词|トークン|токен"
)
# These stand for a word or for nothing, so they leak in the middle of a sentence too.
_FILLER = re.compile(r"pad|unk|mask|unused|reserved|dummy|\d", re.IGNORECASE)
_BEFORE_A_NOUN = re.compile(r"(?:[^\W\d]{1,2},? \(?|[\u3040-\u9fff])\Z")
_AFTER_A_NOUN = re.compile(r"[.,;)](?:\s|\Z)| ?[\u3001\u3002\uff0c\u3040-\u9fff\uac00-\ud7a3]| ([^\W\d])")
# These count only beside a token that is set apart like a word.
_ABOUT_MARKS = re.compile(r"\btoken|template|\bmark(?:s|ers?)\b|delimit|\btags?\b|placeholder|\belement|signals|标记")
# Maltese has Ġ and Ċ at the start of a word or among capitals, and a chart has ▁ among other blocks.
_MARKER = re.compile(r"[ĠĊ▁](?:(?<=[a-z0-9.,:!?][ĠĊ])|(?<=Ċ)Ċ|(?<=Ġ)(?=\w+ Ġ\w+ Ġ)|(?<=▁)(?=[^\W\d]))")
_USER_MARK = re.compile(
    r"<\|im_start\|> ?(?:user|system)|<\|(?:start_header_id|start_of_role|start|header_start)\|>user"
    r"|<start_of_turn>user"
    r"|<\|turn>user|<[|\uff5c](?:[Uu]ser|USER_TOKEN|im_user|user_start|begin_user|message_user)[|\uff5c]>|\[INST\]"
    r"|<(?:SPECIAL_11|extra_id_1)>User"
)
_USER_LABEL = re.compile(
    r"(?:\n|(?<=[.!?]) ?)(?:(?:#{1,3} ?|\*\*)?(?:User|USER|Human|HUMAN|用户)(?:\*\*)?[:\uff1a]"
    r"|### (?:Instruction|User|Human):?\n)"
    r"(?P<turn>\s{0,3}[^\n]{0,200})"
)
_ASSISTANT_LABEL = re.compile(r"(?:Assistant|ASSISTANT|AI|Bot|助手|### Response)\**[:\uff1a]")
# What a template leaves when the server drops its control tokens.
_BARE_ROLE = re.compile(r"(?:\n ?|[.!?])(?:user|assistant)\n")
_OTHER_LABEL = re.compile(r"\**(?!Assistant|AI|Bot|User|Human|System|Answer)[A-Z][a-z]+(?: \w+)?\**: ")
_ASKS_FOR_DIALOGUE = re.compile(
    request_for(
        r"conversation|transcript|(?<!python )(?<!bash )(?<!shell )script\b|chat\b(?! with| about)|interview\b(?! q)"
        r"|scene\b|exchange\b(?! rate)|prompts?\b"
    )
    + r"|dialog|role.?play|few.shot|\bskit|gespräch|对话|(?:^|\n)(?:user|human):"
)
_DIALOGUE = re.compile(
    r"dialog|conversation|transcript|\bscript\b|role.?play|\bchat\b|interview|\bscene\b|\bexchange\b|few.shot|\bskit"
    r"|\bprompt|gespräch|对话|(?:^|\n)(?:user|human):"
)


def is_mentioned(context: Context, token: re.Match[str], by_prompt: bool = True) -> bool:
    """The answer speaks of the token, and does not just emit it."""
    text, (start, end) = context.text, token.span()
    if context.is_quoted(start) or (
        start > 0 and text[start - 1] in "\"'\u201c" and text[end : end + 1] in ('"', "'", "\u201d")
    ):
        return True
    subject = _ABOUT_TEMPLATES if start > 0 and text[start - 1] in ".!?" else _ABOUT_TOKENS
    if _is_a_noun(text, token) or (by_prompt and (context.asks(subject) or context.names(token[0]))):
        return True
    nearby = _CONTROL_TOKEN.sub(" ", context.around(start, end)).lower()
    is_set_apart = text[start - 1 : start] in " \n(*" and text[end : end + 1] in tuple(" .,:;)*")
    return bool(subject.search(nearby) or (is_set_apart and _ABOUT_MARKS.search(nearby)))


def _is_a_noun(text: str, token: re.Match[str]) -> bool:
    """In any language, a sentence that leads up to the token and goes on after it speaks of it."""
    start, end = token.span()
    after = _AFTER_A_NOUN.match(text, end)
    if not after or (after[1] or "").isupper() or _FILLER.search(token[0]):
        return False
    is_rare = text.count(token[0], max(start - 200, 0), end + 200) <= 3
    return is_rare and bool(_BEFORE_A_NOUN.search(text, max(start - 5, 0), start))


def leak(context: Context) -> Symptom | None:
    text = context.text
    explained: set[str] = set()
    last = len(text.rstrip())
    for token in _CONTROL_TOKEN.finditer(text) if "<" in text or "[" in text or "◁" in text else ():
        # To speak of a token is no reason to end on it.
        if (token[0] in explained and token.end() < last) or _is_ordinary(text, token):
            continue
        if not is_mentioned(context, token):
            return Symptom("leak", f"the control token {token[0]}", excerpt(text, token.start() - 100))
        if not context.is_quoted(token.start()):
            explained.add(token[0])
    if text.isascii():
        return None
    markers = [marker.start() for marker in _MARKER.finditer(text)]
    for first, _ in clusters(markers, 2, within=400):
        is_explained = context.asks(_ABOUT_TOKENS) or _ABOUT_TOKENS.search(context.around(first, first).lower())
        if not is_explained and not context.is_quoted(first):
            return Symptom("leak", f"the tokenizer's marker {text[first]}", excerpt(text, first - 40))
    return None


def _is_ordinary(text: str, token: re.Match[str]) -> bool:
    start, end = token.span()
    if token[0] == "<s>":
        return start > 0 and "</s>" in text[end : end + 200]
    if token[0] == "</s>":
        return "<s>" in text[max(start - 200, 1) : start]
    # Some corpora put it in the place of a rare word. The token itself comes without spaces.
    return token[0] == "<unk>" and text[start - 1 : start] in (" ", "") and text[end : end + 1] in (" ", "", "\n")


def runaway(context: Context) -> Symptom | None:
    text = context.text
    lowered = text.lower()
    if not any(word in lowered for word in ("user", "human", "assistant", "inst", "用户", "system")):
        return None
    position = _marked_turn(context)
    if position is None and not context.asks(_ASKS_FOR_DIALOGUE):
        position = _labelled_turn(context)
    return None if position is None else Symptom("runaway", "a turn written for the user", excerpt(text, position - 80))


def _marked_turn(context: Context) -> int | None:
    mark = _USER_MARK.search(context.text)
    return mark.start() if mark and not is_mentioned(context, mark) else None


def _labelled_turn(context: Context) -> int | None:
    """Only the first label counts: a dialogue that is meant begins with one, or is introduced."""
    text = context.text
    label = _BARE_ROLE.search(text)
    if label:
        # A list of roles or of columns has no sentence after each.
        is_turn = " " in text[label.end() : label.end() + 80].strip().partition("\n")[0] or label.end() == len(text)
        is_turn &= (
            label[0][0] != "\n" or context.before(label.start()).rstrip()[-1:] in ".!?`" or "\nassistant\n" in text
        )
    elif label := _USER_LABEL.search(text):
        turn = label["turn"].strip()
        is_reply = _ASSISTANT_LABEL.search(text, label.start(), label.end() + 600)
        is_turn = not turn or turn[-1] in "?\uff1f" or (turn.count(" ") >= 2 and turn[-1] in ".!")
        # In a list of roles or of fields, the line before or after has another label.
        above = context.before(label.start()).rstrip().rpartition("\n")[2]
        below = text[label.end() : label.end() + 60].lstrip()
        is_listed = not turn.endswith("?") and any(map(_OTHER_LABEL.match, (above, below)))
        is_turn = bool(is_reply) or (is_turn and not is_listed)
    if not label or not is_turn or context.is_quoted(label.end()):
        return None
    lead = context.before(label.start() + 1).rstrip()
    is_introduced = not lead or lead.endswith((":", "\uff1a", "**")) or lead.rpartition("\n")[2].startswith("#")
    is_scripted = re.match(r"\s*\**[A-Z]\w{1,15}\**:", text) and not text.lstrip().startswith("Answer")
    return None if is_introduced or is_scripted or _DIALOGUE.search(lead.lower()) else label.start()
