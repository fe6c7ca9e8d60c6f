"""Names a release's Hub repos, and checks before any work that the token may write to them."""

import re
from collections.abc import Collection, Iterable, Mapping
from http import HTTPStatus
from typing import Any

from huggingface_hub import HfApi, ModelCard
from huggingface_hub import errors as hub_errors

from quantship.api.formats import Format
from quantship.api.source_entry import SourceEntry
from quantship.core import progress
from quantship.core.errors import InputError, did_you_mean
from quantship.core.files import home_folder
from quantship.manifest.repo_kinds import check_repo_kinds, kind_of_variant
from quantship.manifest.runs import list_engines_loading
from quantship.manifest.waivers import read_proxy_waiver
from quantship.pipeline.plan import Plan
from quantship.recipe.model import PublishSettings, is_hub_name
from quantship.recipe.variants import BASELINE
from quantship.registry import format_of
from quantship.release.card.metadata import format_front_matter, make_hub_metadata
from quantship.release.hub.ownership import protect_files_before_building
from quantship.release.hub.remote import WITH_WRITE_TOKEN, Remote, find_remote, make_card_error, require_token, retrying
from quantship.release.hub.visibility import list_source_access, require_public_source, require_visibility
from quantship.source.card import SourceCard
from quantship.source.files import licence_files

STATIC_DEPTH = "A release made with --depth static is not tested with prompts, so it cannot be published."


def name_repos(settings: PublishSettings, owner: str | None, model: str, kinds: Iterable[str]) -> dict[str, str]:
    check_repo_kinds(settings)
    owner = settings.owner if owner is None else owner
    if owner is not None and not is_hub_name(owner, parts=(1,)):
        next_step = "Give only a user or an organisation. To name the repos, set publish.repos in the recipe."
        raise InputError(f"{owner!r} is not the name of an owner on the Hub.", next_step)
    plain = re.sub(r"[^A-Za-z0-9_.]+", "-", model).strip("-.")
    names = {kind: settings.repos.get(kind, f"{plain}-{kind}") for kind in kinds}
    if owner is None and any("/" not in name for name in names.values()):
        raise InputError("No Hub owner given.", "Pass --owner NAME, or set publish.owner in the recipe.")
    repos = {kind: name if "/" in name else f"{owner}/{name}" for kind, name in names.items()}
    if bad := next((repo for repo in repos.values() if not is_hub_name(repo, parts=(2,))), None):
        raise InputError(f"{bad} is not a valid name for a Hub repo.", "Set publish.repos in the recipe.")
    if len({repo.lower() for repo in repos.values()}) < len(repos):
        raise InputError(
            "The recipe's publish.repos gives two formats the same repo.", "Give each format its own repo."
        )
    return repos


def check_can_publish(plan: Plan, owner: str, *, replace: bool = False) -> None:
    recipe, source, names = plan.recipe, plan.source, plan.variants.names
    if recipe.gate.depth == "static":
        raise InputError(STATIC_DEPTH, "Choose another --depth, or leave --publish out.")
    if recipe.publish.public:
        for name in names:
            _require_native_engine(name, plan)
    by_kind: dict[str, list[str]] = {}
    for name in names:
        if name != BASELINE or plan.engines.need_conversion:
            by_kind.setdefault(kind_of_variant(name), []).append(name)
    repos = name_repos(recipe.publish, owner, source.name, by_kind)
    remotes = check_access(recipe.publish, repos.values(), SourceEntry.of(source, {}), source.card, source.files)
    for kind, repo in repos.items():
        if not replace and (remote := remotes[repo]):
            retrying(repo, protect_files_before_building, home_folder(), remote, kind, source, by_kind[kind])


def describe_native_pass(format: Format) -> str:
    return f"a pass in {' or '.join(engine.title for engine in list_engines_loading(format))}"


def _require_native_engine(variant: str, plan: Plan) -> None:
    """Refuse a public release of a variant that can be tested here only as a repack, unless the recipe has a waiver."""
    format = format_of(variant)
    if not format.proxy_format or plan.engines.loading(format) or read_proxy_waiver(format, plan.recipe.public()):
        return
    waive = f"set {format.proxy_waiver_key} in the recipe, " if format.proxy_waiver_key else ""
    raise InputError(
        f"A public {variant} release needs {describe_native_pass(format)}, which cannot run on this machine.",
        f"Run the release on a GPU, {waive}or leave {variant} out of the variants.",
    )


def check_access(
    settings: PublishSettings, repos: Iterable[str], source: SourceEntry, card: SourceCard, files: Collection[str]
) -> dict[str, Remote | None]:
    """Check that the release may be published to `repos`, without changing anything on the Hub.

    Return each repo's current state, or None for one that does not exist yet. `files` are the names of the source's
    files.
    """
    require_token("Publishing")
    link = settings.license_link
    if link and "://" not in link and link not in licence_files(files, card.license_file):
        raise InputError(
            f"The recipe's publish.license_link names the file {link}, which is not among the source's licence files.",
            "Give a URL, or put the file into the source under a name that starts with LICENSE.",
        )
    remotes, api = {}, HfApi()
    with progress.activity("check write access"):
        if settings.public:
            require_public_source(settings, retrying(source.name, list_source_access, source, card))
        own = (each.repo or each.cached_repo for each in (*source.with_merged_bases(), source.base or source))
        taken = {str(name).lower() for name in (*own, settings.base_model)}
        for repo in repos:
            if repo.lower() in taken:
                raise InputError(
                    f"Cannot publish to {repo}: it is the source model's own repo.",
                    "Name another repo in the recipe's publish.repos.",
                )
            remotes[repo] = retrying(repo, _check_repo, api, settings, repo)
    return remotes


def _check_repo(api: HfApi, settings: PublishSettings, repo: str) -> Remote | None:
    if settings.license or settings.license_name or settings.license_link or settings.base_model:
        try:
            ModelCard(format_front_matter(make_hub_metadata(settings, SourceCard(), settings.base_model))).validate()
        except ValueError as error:
            raise make_card_error(error) from error
    if (remote := find_remote(repo)) is None:
        _require_create_permission(api, repo)
        return None
    # Whoever can read a repo can open a pull request.
    api.auth_check(repo, write=not settings.pull_request)
    require_visibility(settings, repo, remote.is_private)
    return remote


def _require_create_permission(api: HfApi, repo: str) -> None:
    owner = repo.partition("/")[0]
    try:
        user = api.whoami(cache=True)  # this route has a strict rate limit
    except hub_errors.HfHubHTTPError as error:
        if error.response.status_code == HTTPStatus.NOT_FOUND:
            return  # a self-hosted Hub may lack this route; it then checks access when the repo is created
        raise
    token = (user.get("auth") or {}).get("accessToken") or {}
    organisations = (org["name"] for org in user.get("orgs") or () if _may_write_in(org))
    owners = [user["name"], *organisations]
    if token.get("role") == "fineGrained":
        scopes = (token.get("fineGrained") or {}).get("scoped") or ()
        writable = [scope["entity"] for scope in scopes if "repo.write" in scope["permissions"]]
        if all(entity["type"] != "resource-group" for entity in writable):
            owners = [entity.get("name", "") for entity in writable if entity["type"] in ("user", "org")]
    if token.get("role") == "read":
        raise InputError(f"Your Hub token is read-only, and cannot create {repo}.", WITH_WRITE_TOKEN)
    if owner.lower() not in map(str.lower, owners):
        raise InputError(
            f"Your Hub token cannot create {repo}: it may write to {', '.join(owners) or 'no user or organisation'}.",
            f"{did_you_mean(owner, owners)}Check the owner's name, or use a token that may write to {owner}.",
        )


def _may_write_in(organisation: Mapping[str, Any]) -> bool:
    roles = [organisation.get("roleInOrg"), *(group["role"] for group in organisation.get("resourceGroups") or ())]
    return any(role not in ("read", "no_access") for role in roles)
