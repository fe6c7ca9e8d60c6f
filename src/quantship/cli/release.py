"""`quantship release`."""

import json

from quantship.cli.prefect_setup import start_prefect
from quantship.cli.summary import print_summary
from quantship.cli.terminal import print_error, showing_progress
from quantship.errors import ExitStatus
from quantship.locations import home_folder
from quantship.manifest.release import ReleaseFailedError
from quantship.plan.request import make_request
from quantship.publish.access import check_request
from quantship.recipe.gate import Depth


def run(
    source: str,
    recipe: str,
    quants: list[str] | None,
    calibration: str | None,
    depth: Depth | None,
    publish: str | None,
    as_json: bool,
) -> ExitStatus:
    home = home_folder()
    with showing_progress():
        # A typing mistake should not wait for Prefect. The flow gets the commit that was found here.
        request = make_request(source, recipe, quants, calibration, depth)
        if publish is not None:
            check_request(request, publish)
        start_prefect(home)
        from quantship.flows.release import release as release_flow

        try:
            release = release_flow(request.source.pinned, recipe, quants, calibration, depth, publish)
        except ReleaseFailedError as failure:
            release = failure.release
    for error in dict.fromkeys(release.errors.values()):
        print_error(error, ", ".join(step for step, other in release.errors.items() if other is error))
    print_summary(release, stderr=as_json)
    if as_json:
        print(json.dumps(release.document(), indent=2))
    return release.exit_status
