"""Files on the Hugging Face Hub, which are read at one commit for a whole run."""

import re
from typing import Any
from urllib.parse import unquote

import datasets
from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from samestep.runtime.faults import retrying
from samestep.runtime.sharing import shared

_URL = re.compile(
    r"hf://datasets/(?P<repo>[^/@*?\[]+/[^/@*?\[]+)(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?=/|$)"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_TIMEOUT_SECONDS = 60


class Commits:
    """The commit of each repository that a source reads, under keys such as "owner/name@main"."""

    def __init__(self, saved: dict[str, str] | None = None) -> None:
        self._saved = saved or {}
        self.found: dict[str, str] = {}
        self._listed: dict[str, list[str]] = {}

    def of(self, repo: str, revision: str | None, config: Any) -> str:
        """The saved commit, or else the one that a branch or a tag names now."""
        name = f"{repo}@{(revision := revision or 'main')}"
        if name not in self.found:
            self.found[name] = self._saved.get(name) or _latest(repo, revision, config)
        return self.found[name]

    def in_pattern(self, url: str, config: Any) -> str:
        """A URL or a pattern with a commit in place of its branch. One that is not of the Hub stays as it is."""
        if not (match := _URL.search(url)):
            return url
        return _at(url, self.of(match["repo"], unquote(match["revision"] or ""), config))

    def in_path(self, url: str, config: Any, *, can_move: bool = True) -> str:
        """As `in_pattern`, for a file that `load_dataset` has listed. That has put today's commit into its path."""
        match = _URL.search(url)
        if not match or (commit := match["revision"]) in self.found.values():
            return url
        if not _COMMIT.fullmatch(commit or ""):
            return self.in_pattern(url, config) if can_move else url
        listed = self._listed.setdefault(match["repo"], [])
        listed += [commit] * (commit not in listed)
        name = f"{match['repo']}@main" + "+" * listed.index(commit)  # A script may join two commits of a repository.
        return _at(url, self.found.setdefault(name, self._saved.get(name, commit) if can_move else commit))


def without_commit(url: str) -> str:
    """The name under which a file is known from one commit to the next."""
    return _URL.sub(r"hf://datasets/\g<repo>", url) if "hf://" in url else url


def is_at_commit(url: str) -> bool:
    return bool((match := _URL.match(url)) and _COMMIT.fullmatch(match["revision"] or ""))


def fetch(url: str, span: str, config: Any) -> bytes:
    """A range of a file at a commit. The Hub's file system would first list the file's folder, on every rank."""
    match, options = _URL.match(url), _options(config)
    assert match is not None
    place = {"repo_type": "dataset", "revision": match["revision"], "endpoint": options["endpoint"]}
    address = hf_hub_url(match["repo"], url[match.end() + 1 :], **place)
    headers = build_hf_headers(token=options["token"]) | {"Range": span, "Accept-Encoding": "identity"}
    answer = get_session().get(address, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True)
    hf_raise_for_status(answer)
    return answer.content


def _at(url: str, commit: str) -> str:
    return _URL.sub(rf"hf://datasets/\g<repo>@{commit}", url)


def _latest(repo: str, revision: str, config: Any) -> str:
    if _COMMIT.fullmatch(revision):
        return revision
    api = HfApi(**_options(config))

    def ask() -> bytes:
        return str(api.dataset_info(repo, revision=revision, expand=["sha"], timeout=_TIMEOUT_SECONDS).sha).encode()

    return shared(f"the commit of {api.endpoint}/{repo}@{revision}", lambda: retrying(ask)).decode()


def _options(config: Any) -> dict[str, Any]:
    given = config.storage_options.get("hf", config.storage_options)
    return {"endpoint": given.get("endpoint", datasets.config.HF_ENDPOINT), "token": given.get("token", config.token)}
