"""The options of the command that sizes a model for a machine."""

from typing import Annotated, Literal

import typer

from quantship.cli.common import AsJson, errors_rendered

commands = typer.Typer()


@commands.command()
def fit(
    model: Annotated[
        str, typer.Argument(metavar="ARTIFACT|SOURCE", help="A GGUF, an NVFP4 or FP8 folder, or a Hub repo or folder.")
    ],
    quant: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Predict this variant: BF16, NVFP4, FP8 or a type of llama.cpp.")
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="As 8x24GiB, 2x24GiB,1x16GiB or 4xh100. By default, those here.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokens in each slot. By default 8192, or the model's limit.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Slots: requests served at once.")] = 1,
    cache_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Of the KV cache, such as q8_0, or fp8 in vLLM.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokens in one step. By default, as the engine has it.")
    ] = None,
    reserve: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Kept free on each GPU. By default 768MiB, or 8% of a small one.")
    ] = None,
    engine: Annotated[Literal["llama.cpp", "vllm"] | None, typer.Option(help="For a source in BF16.")] = None,
    recipe: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="For its fork of llama.cpp, and its quantization settings.")
    ] = "default",
    layers: Annotated[bool, typer.Option("--layers", help="Show every layer.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say whether a model fits some GPUs, and how to split it, without reading its weights."""
    with errors_rendered(as_json, {"fits": False, "kv_cache_bytes": None, "devices": [], "args": []}):
        from quantship.cli.fit import ask, run

        question = ask(gpus, context, parallel, batch, cache_type, reserve)
        status = run(model, quant, engine, recipe, question, shows_layers=layers, as_json=as_json)
    raise typer.Exit(status)
