"""A place on the Hub, as people type or paste it."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

GGUF = ".gguf"
_NAME = r"(?P<repo>\w[\w.-]*(?:/[\w.-]+)?)"
_TYPED = re.compile(rf"(?:hf://)?{_NAME}(?P<folder>(?:/[^/@]+)*)/?(?:@(?P<revision>.+))?")
_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<path>[^?#]*)(?:[?#].*)?", re.IGNORECASE)
_PAGE = re.compile(
    rf"{_NAME}/(?P<page>tree|blob|resolve|raw|commits?)/(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)(?P<folder>.*)"
)


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    folder: str = ""
    """Or a GGUF's path."""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repo, self.folder))) + (f"@{self.revision}" if self.revision else "")


def parse_address(text: str) -> Address | None:
    """`owner/name/folder@revision`, of which the last two are optional, or the URL of one of a repo's pages."""
    text = text.strip()
    site = _SITE.fullmatch(text)
    if site and (page := _PAGE.fullmatch(site["path"])):
        is_whole = page["page"] == "tree" or page["folder"].endswith(GGUF)
        folder = page["folder"] if is_whole else page["folder"].rpartition("/")[0]
        return Address(page["repo"], unquote(page["revision"]), unquote(folder).strip("/"))
    match = _TYPED.fullmatch(site["path"] if site else text)
    return Address(match["repo"], match["revision"], match["folder"].strip("/")) if match else None
