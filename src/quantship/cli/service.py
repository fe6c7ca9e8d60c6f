"""The options of the command that sets the service up."""

from pathlib import Path
from typing import Annotated

import typer

from quantship.cli.common import AsJson, errors_rendered

commands = typer.Typer()


@commands.command()
def deploy(
    watch: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The watch list, as the coordinator finds it.")
    ] = None,
    cron: Annotated[
        str | None, typer.Option("--cron", metavar="CRON", help="When to poll; at first, every 15 minutes.")
    ] = None,
    regate_cron: Annotated[
        str | None, typer.Option(metavar="CRON", help="When to look for new engines; at first, daily.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(metavar="ZONE", help="Of both; at first, UTC.")] = None,
    notify: Annotated[
        str | None, typer.Option(metavar="TYPE/NAME", help="A Prefect notification block, or none.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Create or update the work pools and the deployments. An option that is left out stays as it is."""
    with errors_rendered(as_json, {"pools": [], "deployments": []}):
        from quantship.cli.deploy import run

        run(watch, cron, regate_cron, timezone, notify, as_json)
