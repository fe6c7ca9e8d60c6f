"""Reads the converter's output for the failures that lie in the source."""

import re

from quantship.errors import ToolError, UnsupportedError

_A_FORK = "a llama.cpp that does in the recipe's llama_cpp section"
_ALLOW_CODE = "Read its .py files, and set source.allow_code to true in the recipe."
_ABSENT_KEY = re.compile(
    r"""KeyError: "could not find any of: \[(.+)\]"$|hparams\[.*\n(?:[ ~^]+\n)?KeyError: ('\w+')$"""
)


def raise_if_unsupported(error: ToolError, *, projector: bool = False, withholds_code: bool = False) -> None:
    """`withholds_code` says that the source names Python files of its own, which the converter was not shown."""
    if refusal := _refusal(error.output, projector, withholds_code):
        raise UnsupportedError(*refusal) from error


def _refusal(output: str, projector: bool, withholds_code: bool) -> tuple[str, str] | None:
    last = output.rpartition("\n")[2]
    if match := re.search(r"ModuleNotFoundError: No module named '(\w+)", output):
        cause = f"The converter needs the Python module {match[1]}, which is not in its toolchain."
        return cause, "Add its package to llama_cpp.packages in the recipe."
    if match := re.search(r"Model (\S+) is not supported", output):
        return (
            f"This llama.cpp does not know {'the vision part of ' if projector else ''}the architecture {match[1]}.",
            f"Set gguf.projector to false, or name {_A_FORK}."
            if projector
            else f"Check `architectures` in config.json, or name {_A_FORK}.",
        )
    if "Failed to detect model architecture" in last:
        return "config.json names no architecture.", 'Add it, as in "architectures": ["LlamaForCausalLM"].'
    if re.search(r"Quant (method|format).* not yet supported|gptq dequantization is not|multiple config groups", last):
        cause = f"The source is quantized already, in a way that llama.cpp cannot take ({last.partition(': ')[2]})."
        return f"{cause} See quantization_config in config.json.", "Give the checkpoint that it was made from."
    if withholds_code and re.search(r"[Tt]okenizer", output) and "pre-tokenizer" not in last:
        return f"Its tokenizer_config.json names a tokenizer that needs the source's own Python ({last}).", _ALLOW_CODE
    if "pre-tokenizer was not recognized" in last:
        if withholds_code:
            return "Its tokenizer_config.json names the source's own Python, and is unknown without it.", _ALLOW_CODE
        return (
            "This llama.cpp does not know the pre-tokenizer of tokenizer.json, and would split text in another way.",
            f"Use the base model's tokenizer if this one was changed by accident, or name {_A_FORK}.",
        )
    if match := _ABSENT_KEY.search(output):
        cause = f"config.json lacks {match[1] or match[2]}, which llama.cpp's converter needs."
        return cause, "Copy the key from the base model's config."
    if match := re.search(r"Can not map tensor (.+)", last):
        next_step = f"If it is a value head or an adapter, take it out or merge it. Or else name {_A_FORK}."
        return f"This llama.cpp does not know the tensor {match[1]} of the source's weights.", next_step
    return None
