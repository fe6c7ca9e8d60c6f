"""The options of `quantship bench`."""

from pathlib import Path
from typing import Annotated

import typer

from quantship.cli.common import AsJson, errors_rendered

commands = typer.Typer()
Numbers = list[str] | None


@commands.command()
def bench(
    artifact: Annotated[Path | None, typer.Argument(help="Anyone's GGUF file, or NVFP4 or FP8 folder.")] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="A running OpenAI-compatible server.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Where the endpoint serves several.")] = None,
    recipe: Annotated[str, typer.Option(metavar="NAME|FILE", help="A built-in recipe, or a YAML file.")] = "default",
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="Another of the recipe's profiles.")] = None,
    draft: Annotated[str | None, typer.Option(metavar="GGUF|SOURCE", help="Also time speculation with it.")] = None,
    targets: Annotated[
        list[str] | None, typer.Option("--target", metavar="NAME", help="Refuse a machine that is none of these.")
    ] = None,
    prompt_tokens: Annotated[int | None, typer.Option(metavar="N", help="Of the headline; the default is 512.")] = None,
    output_tokens: Annotated[int | None, typer.Option(metavar="N", help="The default is 128.")] = None,
    prompt_lengths: Annotated[Numbers, typer.Option(metavar="N,N", help="In place of the target's sweep.")] = None,
    streams: Annotated[Numbers, typer.Option(metavar="N,N", help="In place of the target's sweep.")] = None,
    sweep: Annotated[bool, typer.Option(help="Without it, only the lengths and streams that are given here.")] = True,
    as_json: AsJson = False,
) -> None:
    """Time a file or a running server: one stream, a sweep, and speculation."""
    given = {
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "prompt_lengths": prompt_lengths or (None if sweep else ()),
        "streams": streams or (None if sweep else ()),
    }
    with errors_rendered(as_json, {"verdict": "fail", "decode_tokens_per_s": None, "prefill_tokens_per_s": None}):
        from quantship.cli.bench import run

        status = run(
            artifact,
            endpoint,
            model=model,
            recipe_name=recipe,
            profile=profile,
            draft=draft,
            targets=targets or (),
            options={name: value for name, value in given.items() if value is not None},
            as_json=as_json,
        )
    raise typer.Exit(status)
