"""Runs in vLLM's Python: renders turns with each chat template, and reads them back with vLLM's real parsers."""

import json
import re
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": SCHEMA}}]
ASK = [{"role": "user", "content": "Weather in Oslo?"}]
END = "<eos>"
MARKER = re.compile(r"<[/|\uff5c]*[^\s<>{}'\"=]{2,30}>|\[/?[A-Z_]{4,20}\]")


def make_tokenizer(case):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token=END)
    tokenizer.add_tokens(sorted({*MARKER.findall(case["template"]), "<think>", "</think>"}))
    tokenizer.chat_template = case["template"]
    return tokenizer


def parse(case, tokenizer, prompt, text, tools=None):
    parser = ParserManager.get_parser(case.get("tools"), case.get("reasoning"), True, tokenizer=tokenizer)
    more = {"tools": tools, "tool_choice": "auto"} if tools else {}
    request = ChatCompletionRequest(model="m", messages=ASK, **more)
    instance = parser(tokenizer, request.tools, chat_template_kwargs={})
    instance.set_prompt_token_ids(tokenizer.encode(prompt, add_special_tokens=False))
    return instance.parse(text, request, True, tokenizer.encode(text, add_special_tokens=False))


def read_call(case, tokenizer):
    """The model's output is what the template writes for a call, after what it also writes for a plain answer."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    turns = [{"content": "", "tool_calls": [call]}, {"content": "Sunny."}]
    called, plain = (
        tokenizer.apply_chat_template([*ASK, {"role": "assistant", **turn}], tools=TOOLS, tokenize=False)
        for turn in turns
    )
    before, _, after = plain.rpartition("Sunny.")
    start = called.rindex("Weather in Oslo?")
    tail = before[before.rindex("Weather in Oslo?") :]
    shared = next((n for n, (a, b) in enumerate(zip(called[start:], tail, strict=False)) if a != b), len(tail))
    text = called[start + shared :].removesuffix(after)
    if shared and tail[shared - 1] == "<":
        text = "<" + text
    _, _, calls = parse(case | {"reasoning": None}, tokenizer, "", text, TOOLS)
    return [[each.name, json.loads(each.arguments)] for each in calls or ()] or text


def read_answer(case, tokenizer):
    """Answer as the model would under the template's defaults: think, unless the prompt has closed the thinking."""
    opening, closing = case["tags"]
    prompt = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
    tail = prompt[prompt.rindex("Oslo?") :]
    text = "Sunny."
    if closing not in tail:
        text = f"{'' if opening in tail else opening}Hmm.{closing}Sunny."
    reasoning, content, _ = parse(case, tokenizer, prompt, text)
    return [(reasoning or "").strip(), (content or "").strip()]


results = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    results[name] = {}
    for kind, read in (("tools", read_call), ("reasoning", read_answer)):
        if kind in case:
            try:
                results[name][kind] = read(case, make_tokenizer(case))
            except Exception as error:
                results[name][kind] = repr(error)
Path(sys.argv[2]).write_text(json.dumps(results))
