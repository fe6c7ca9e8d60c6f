"""`quantship plan`."""

import shutil

from rich import box
from rich.table import Column, Table

from quantship.cli.terminal import make_console
from quantship.locations import home_folder
from quantship.plan.request import make_request
from quantship.plan.sizes import make_plan
from quantship.recipe.gate import Depth
from quantship.units import format_bytes


def run(
    source: str,
    recipe: str,
    quants: list[str] | None,
    as_json: bool,
    *,
    low_disk: bool = False,
    depth: Depth | None = None,
) -> None:
    request = make_request(source, recipe, quants, None, depth)
    plan = make_plan(request, low_disk=low_disk)
    for warning in request.warnings():
        make_console(stderr=True).print(warning, style="yellow")
    if as_json:
        print(plan.model_dump_json(indent=2))
        return
    console, home = make_console(), home_folder()
    console.print(plan.source, style="bold")
    about = "" if plan.parameters_are_exact else "About "
    console.print(f"{about}{plan.parameters:,} parameters in {format_bytes(plan.source_bytes)}")
    columns = (Column(heading, justify="right") for heading in ("Estimated size", "Bits/weight"))
    table = Table("Variant", *columns, box=box.SIMPLE_HEAD)
    for variant in plan.variants:
        figures = (
            (format_bytes(variant.size_bytes), f"{variant.bits_per_weight:.2f}") if variant.size_bytes else ("?", "?")
        )
        table.add_row(variant.name, *figures)
    console.print(table, soft_wrap=False)
    for skipped in plan.skipped:
        console.print(f"{skipped.name} is skipped: {skipped.reason}")
    free = shutil.disk_usage(home).free
    style = "bold red" if plan.disk_bytes > free else ""
    console.print(
        f"Needs about {format_bytes(plan.disk_bytes)} in {home}, which has {format_bytes(free)} free.", style=style
    )
    if plan.low_disk:
        console.print("That is in low-disk mode, with one variant at a time.", style="dim")
    elif plan.low_disk_bytes < plan.disk_bytes:
        hint = f"With --publish and --low-disk, about {format_bytes(plan.low_disk_bytes)}."
        console.print(hint, style="" if style else "dim")
    time = f"{plan.hours:,.1f} hours" if plan.hours >= 1.5 else f"{max(2, round(60 * plan.hours))} minutes"
    depth = request.recipe.gate.depth
    console.print(f"Takes roughly {time} here at the {depth} depth, without building toolchains or uploading.")
