"""The servers that `plan --gpus` shows for models of real sizes, and that the engines' real parsers accept them.

After a deliberate change, run this file with UPDATE_GOLDEN=1, and read the difference in serve-commands.txt.
"""

import os
import shlex
import subprocess
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

from quantship.core.errors import InputError
from quantship.engines.vllm.lint.combinations import Combination, Option, Variable, run_vllm_parser
from quantship.memory.machines import machine_for
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import read_request
from quantship.recipe.profile import split_options
from tests.support.gpus import MACHINES
from tests.support.real_shapes import MODELS, recipe_for, write_real_shape

GOLDEN = Path(__file__).with_name("serve-commands.txt")
HEADING = """\
# Written by test_serve_commands.py. The default recipe is planned with --quant Q4_K_M,NVFP4, and Ultra's with Q4_K_M.
# `=` has what all of a model's commands in one engine share. An indented line has its changes from the line above.
"""
QUANTS = {"default": ["Q4_K_M", "NVFP4"], "llama-3.1-nemotron-ultra-253b": ["Q4_K_M"]}


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Gives a model's estimate, or the error that refuses it, by machine."""
    parent = tmp_path_factory.mktemp("shapes")

    @cache
    def plan(model):
        folder, recipe = write_real_shape(parent, model, stacks_experts=True), recipe_for(model)
        request, results = read_request(str(folder), recipe, QUANTS.get(recipe), None, None, False), {}
        for spec in MACHINES:
            try:
                results[spec] = estimate_release(request.on_another_machine(machine_for(spec)))
            except InputError as error:
                results[spec] = error
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantship.pipeline.estimate.sizes._resolve_models", lambda *_: iter(()))  # drafts on the Hub
        yield plan


def list_servers(results):
    return [server for result in results.values() if not isinstance(result, InputError) for server in result.servers]


def list_words(server):
    variables = [f"{name}={value}" for name, value in server.command.env.items()]
    return [*variables, *map(shlex.join, split_options(server.command.args))]


def render(results):
    lines, shared = [], {}
    for server in list_servers(results):
        words = list_words(server)
        shared[server.engine] = [word for word in shared.get(server.engine, words) if word in words]
    lines += [f"= {engine} {' '.join(words)}" for engine, words in shared.items()]
    machines = defaultdict(list)
    for spec, result in results.items():
        machines["\n".join(render_machine(result, shared))].append(spec)
    return "\n".join([*lines, *(f"{', '.join(specs)}\n{text}" for text, specs in machines.items())]) + "\n"


def render_machine(result, shared):
    if isinstance(result, InputError):
        return [f"  refused: {result.cause}"]
    lines, above = [f"  note: {note}" for note in result.plan.notes], (None, [])
    for server in result.servers:
        name = f"{server.variant}{' repacked' * server.is_proxy} {server.engine}"
        words = [word for word in list_words(server) if word not in shared[server.engine]]
        if name == above[0]:
            flags = {word.split()[0] for word in words}
            gone = [f"(no {word.split()[0]})" for word in above[1] if word.split()[0] not in flags]
            changes = [*(word for word in words if word not in above[1]), *gone]
            lines.append(f"    {server.purpose} {server.profile}: {' '.join(changes)}")
        else:
            lines.append(" ".join([f"  {name}:", *words]))
        above = name, words
    return lines


def read_golden():
    sections = GOLDEN.read_text().split("\n## ")[1:] if GOLDEN.exists() else []
    return dict(section.split("\n", 1) for section in sections)


@pytest.mark.parametrize("model", MODELS)
def test_the_commands_are_the_reviewed_ones(model, plans):
    text = render(plans(model))
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(
            HEADING + "".join(f"\n## {name}\n{each}" for name, each in (read_golden() | {model: text}).items())
        )
    assert text == read_golden()[model]


def list_commands(plans, engine):
    commands = [each.command for model in MODELS for each in list_servers(plans(model)) if each.engine == engine]
    return list({(command.args, *command.env.items()): command for command in commands}.values())


@pytest.mark.real
@pytest.mark.long
def test_vllms_own_parser_accepts_every_command(plans, vllm, store):
    commands = list_commands(plans, "vllm")
    combinations = [
        Combination(
            {},
            tuple(Option(words, ()) for words in split_options(args)),
            {name: Variable(value, ()) for name, value in env.items()},
        )
        for args, env in [*((each.args, each.env) for each in commands), (("--max-num-seqs", "many"), {})]
    ]
    *answers, control = run_vllm_parser(store, vllm, combinations)
    faults = [(each.args, fault.message) for each, found in zip(commands, answers, strict=True) for fault, _ in found]
    assert (faults, len(commands) > len(MODELS), bool(control)) == ([], True, True)


@pytest.mark.real
def test_llama_servers_own_parser_accepts_every_command(plans, llama):
    """llama-server reads its flags in order, and exits at --version."""

    def run(*args):
        return subprocess.run([llama.tool("llama-server"), *args, "--version"], capture_output=True).returncode

    assert run("--parallel", "many") != 0
    assert [each.args for each in list_commands(plans, "llama.cpp") if run(*each.args)] == []
