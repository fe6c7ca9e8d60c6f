"""`quantship release`: runs the release flow on a checkpoint, and prints the summary."""

from quantship.cli.options import ReleaseOptions
from quantship.cli.prefect_setup import Prefect
from quantship.cli.terminal import print_error, print_json, showing_progress
from quantship.core.errors import ExitStatus
from quantship.core.files import home_folder


def run(options: ReleaseOptions) -> ExitStatus:
    prefect = Prefect(home_folder())
    # These slow imports come second, so that the Prefect server starts in the meantime.
    from quantship.cli.summary import print_summary
    from quantship.pipeline.plan import make_plan, require_a_destination
    from quantship.release.hub.access import check_can_publish
    from quantship.release.result import ReleaseFailedError

    settings = (options.recipe, options.quants, options.calibration, options.depth)
    more = (options.evals, options.eval_limit, options.tune)
    with showing_progress(options.verbose):
        # Validate the input first, so that a typo is reported without waiting for Prefect. The flow gets the commits
        # that are resolved here.
        request = make_plan(options.source, *settings, options.low_disk, options.base, options.name, *more)
        require_a_destination(request, options.publish)
        if options.publish is not None:
            check_can_publish(request, options.publish, replace=options.replace)
        prefect.connect(meanwhile=["quantship.flows.release", "mlflow.tracking.client"])
        from quantship.flows.release import release as release_flow

        source, base = request.source.pinned, request.source.base.pinned if request.source.base else None
        try:
            release = release_flow(
                source, *settings, options.publish, options.low_disk, options.replace, base, options.name, *more
            )
        except ReleaseFailedError as failure:
            release = failure.release
    for error in dict.fromkeys(release.errors.values()):
        print_error(error, ", ".join(step for step, other in release.errors.items() if other is error))
    print_summary(release, stderr=options.as_json)
    if options.as_json:
        print_json(**release.document())
    return release.exit_status
