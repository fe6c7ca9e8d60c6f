"""The choice of vLLM's tool-call and reasoning parsers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from quantship.engines.vllm.parsers import find_parsers, list_parser_flags, load_rules
from quantship.engines.vllm.scripts.describe_vllm import list_parsers
from quantship.engines.vllm.toolchain import Vllm
from quantship.recipe.model import VllmOrigin
from quantship.recipe.serve import EngineServing

JSON_CALL = '<|im_start|><tool_call>\\n{\\"name\\": <function-name>, \\"arguments\\": <args>}\\n</tool_call>'
HISTORY = "{{ '<think>\\n' + reasoning_content + '\\n</think>' }}"
PROMPT = "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n"
SWITCH = "{%- if enable_thinking is defined and enable_thinking is false %}{{- '<think>\\n\\n</think>' }}{%- endif %}"
R1 = "{{ content.split('</think>')[-1] }}<\uff5ctool▁calls▁begin\uff5c>```json{{'<\uff5cAssistant\uff5c><think>\\n'}}"
# llama.cpp's templates: the model's type where a rule needs it, its tool parser and its reasoning parser.
# Where vllm-project/recipes has the family, these are its parsers.
REAL = {
    "Apertus-8B-Instruct": ("", "apertus", None),
    "Bielik-11B-v3.0-Instruct": ("", "hermes", None),
    "ByteDance-Seed-OSS": ("", "seed_oss", "seed_oss"),
    "GLM-4.6": ("", "glm45", "glm45"),
    "GLM-4.7-Flash": ("", "glm47", "glm45"),
    "Kimi-K2-Instruct": ("", "kimi_k2", None),
    "Kimi-K2-Thinking": ("", "kimi_k2", "kimi_k2"),
    "LFM2.5-8B-A1B": ("", "lfm2", None),
    "LFM2.5-VL": ("", "lfm2", None),
    "LFM3": ("", "qwen3_coder", None),
    "MiMo-VL": ("", "hermes", None),
    "MiniMax-M2": ("", "minimax_m2", "minimax_m2"),
    "MiniMax-M3": ("", "minimax_m3", "minimax_m3"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("nemotron_h", "qwen3_coder", "nemotron_v3"),
    "NVIDIA-Nemotron-Nano-v2": ("nemotron_h", None, None),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("", "hermes", None),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("", "hermes", None),
    "Qwen-QwQ-32B": ("", "hermes", None),
    "Qwen-Qwen2.5-7B-Instruct": ("", "hermes", None),
    "Qwen-Qwen3-0.6B": ("", "hermes", "qwen3"),
    "Qwen3-Coder": ("", "qwen3_coder", None),
    "Qwen3.5-4B": ("qwen3_5_text", "qwen3_coder", "qwen3"),
    "Reka-Edge": ("", "hermes", None),
    "Spark2.5": ("", "glm47", None),
    "StepFun3.5-Flash": ("step3p5", "step3p5", "step3p5"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("llama", None, "deepseek_r1"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v3", "deepseek_v31", "deepseek_v3"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "deepseek_v32", "deepseek_v3"),
    "deepseek-ai-DeepSeek-V4": ("deepseek_v4", "deepseek_v4", "deepseek_v4"),
    "google-gemma-4-31B-it": ("", "gemma4", "gemma4"),
    "ibm-granite-granite-3.3-2B-Instruct": ("", "granite", None),
    "ibm-granite-granite-4.0": ("", "hermes", None),
    "ibm-granite-granite-4.1": ("", "hermes", None),
    "inclusionai-ling-3.0-flash": ("", "ling3", "ling3"),
    "llama-cpp-deepseek-r1": ("deepseek_v3", "deepseek_v3", "deepseek_r1"),
    "meta-llama-Llama-3.1-8B-Instruct": ("", "llama3_json", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("", "llama3_json", None),
    "meta-llama-Llama-3.3-70B-Instruct": ("", "llama3_json", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("", "mistral", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("", "mistral", None),
    "moonshotai-Kimi-K2": ("", "kimi_k2", None),
    "openai-gpt-oss-120b": ("gpt_oss", "openai", "openai_gptoss"),
    "openbmb-MiniCPM5-1B": ("", "minicpm5", None),
    "poolside-Laguna-S-2.1": ("laguna", "poolside_v1", "poolside_v1"),
    "poolside-Laguna-XS-2.1": ("laguna", "poolside_v1", "poolside_v1"),
    "poolside-Laguna-XS.2": ("laguna", "poolside_v1", "poolside_v1"),
    "unsloth-mistral-Devstral-Small-2507": ("", "mistral", None),
}
# transformers cannot render a call with these templates, or vLLM does not use the template.
NOT_READ_BACK = {
    *((name, "tools") for name in REAL if name.startswith(("Kimi", "llama-cpp", "ibm-granite-granite-3", "openai"))),
    ("openai-gpt-oss-120b", "reasoning"),
    ("deepseek-ai-DeepSeek-V4", "reasoning"),
}
TAGS = {
    "seed_oss": ["<seed:think>", "</seed:think>"],
    "minimax_m3": ["<mm:think>", "</mm:think>"],
    "gemma4": ["<|channel>thought\n", "<channel|>"],
}


@pytest.mark.parametrize(
    ("template", "model_type", "expected"),
    [
        (JSON_CALL + HISTORY + PROMPT + "' }}" + SWITCH + "{%- endif %}", "qwen3", ("hermes", "qwen3")),
        (JSON_CALL + HISTORY + PROMPT + "' }}{%- endif %}", "qwen3", ("hermes", None)),
        (JSON_CALL + HISTORY + PROMPT + "<think>\\n' }}{%- endif %}", "qwen3", ("hermes", "deepseek_r1")),
        (JSON_CALL + PROMPT + "<think>\\n\\n</think>' }}{%- endif %}", "qwen3", ("hermes", None)),
        (JSON_CALL + PROMPT + "' }}{% if deep %}<think>{% endif %}{%- endif %}", "qwen3", ("hermes", None)),
        (R1, "deepseek_v3", ("deepseek_v3", "deepseek_r1")),
        (R1, "qwen2", (None, "deepseek_r1")),
        ("", "deepseek_v4", ("deepseek_v4", "deepseek_v4")),
        (PROMPT + "' }}{%- endif %}", "llama", (None, None)),
    ],
    ids=["switch", "never thinks", "always thinks", "closed", "own switch", "R1", "distilled", "built in", "plain"],
)
def test_a_reasoning_parser_is_chosen_only_for_a_model_that_thinks(template, model_type, expected):
    found = find_parsers(template, model_type)
    assert (found.get("tools"), found.get("reasoning")) == expected


def test_a_parser_that_the_installed_vllm_lacks_is_left_out(tmp_path):
    (tmp_path / "tool_parsers").mkdir()
    (tmp_path / "tool_parsers" / "__init__.py").write_text('_TO_REGISTER = {"deepseek_v3": ("file", "Class")}')
    assert find_parsers(R1, "deepseek_v3", list_parsers(tmp_path)) == {"tools": "deepseek_v3"}
    assert Vllm(VllmOrigin(command=("uv", "run", "vllm")), "0.1.2", "key").list_parsers() == {}


def test_a_recipe_that_names_a_parser_in_one_feature_gets_none_of_that_kind_elsewhere():
    parsers = {"tools": "hermes", "reasoning": "qwen3"}
    serving = EngineServing(features={"think": {"args": "--reasoning_parser=mine"}})
    assert list_parser_flags(parsers, serving) == {"--enable-auto-tool-choice": None, "--tool-call-parser": "hermes"}


@pytest.fixture(scope="module")
def real_cases(llama):
    cases = {}
    for path in (llama.tree.folder / "models" / "templates").glob("*.jinja"):
        template = path.read_text(encoding="utf-8")
        found = find_parsers(template, REAL.get(path.stem, ("",))[0])
        cases[path.stem] = found | {
            "template": template,
            "tags": TAGS.get(found.get("reasoning"), ["<think>", "</think>"]),
        }
    return cases


@pytest.mark.real
def test_real_templates_get_their_parsers_and_all_others_none(real_cases):
    found = {name: (case.get("tools"), case.get("reasoning")) for name, case in real_cases.items()}
    assert found == dict.fromkeys(found, (None, None)) | {name: row[1:] for name, row in REAL.items()}


@pytest.mark.real
def test_the_locked_vllm_has_every_parser_that_a_rule_names(vllm):
    registered = list_parsers(next(vllm.python.parents[1].glob("lib/*/site-packages/vllm")))
    assert [rule for kind, rules in load_rules().items() for rule in rules if rule.parser not in registered[kind]] == []


@pytest.mark.real
@pytest.mark.long
def test_vllms_parsers_read_back_what_each_template_writes(vllm, real_cases, tmp_path):
    question, answer = tmp_path / "cases.json", tmp_path / "results.json"
    question.write_text(json.dumps(real_cases))
    command = [vllm.python, Path(__file__).with_name("parse_with_vllm.py"), question, answer]
    subprocess.run(command, env=os.environ | {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}, check=True)
    results = json.loads(answer.read_text())
    # poolside_v1 separates the reasoning only if a request asks for thinking. The answer is kept either way.
    assert results["poolside-Laguna-S-2.1"].pop("reasoning") == ["", "Hmm.</think>Sunny."]
    good = ([["weather", {"city": "Oslo"}]], ["Hmm.", "Sunny."], ["", "Sunny."])
    read = {(name, kind): value for name, kinds in results.items() for kind, value in kinds.items()}
    assert {key: value for key, value in read.items() if value not in good and key not in NOT_READ_BACK} == {}
