"""Fetching files from the Hugging Face hub, and telling an absent file from an absent hub.

huggingface_hub is slow to import, so each function imports it when it is called.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from easydel_core.errors import UserError
from easydel_like.console import DownloadBar

TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def is_offline() -> bool:
    """Whether `HF_HUB_OFFLINE` is set."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def is_transient(status: int) -> bool:
    """Whether the same request may succeed later."""
    return status in TRANSIENT_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def download(repo: str, filename: str, revision: str | None) -> Path | None:
    """Fetches a file into the hub's cache, and returns its path.

    Returns:
      None if the repository has no such file or, offline, if the cache has none.

    Raises:
      UserError: If the hub does not say whether there is such a file, or does not send it.
    """
    from huggingface_hub import errors, hf_hub_download, utils

    bar = {} if utils.are_progress_bars_disabled() else {"tqdm_class": DownloadBar}
    options = _accepted_by(hf_hub_download, **bar)
    with _explaining(repo, filename):
        try:
            return Path(hf_hub_download(repo, filename, revision=revision, **options))
        except errors.LocalEntryNotFoundError as error:
            if (
                is_offline()
                or _says_absent(error.__cause__)
                or cache_knows(repo, filename, revision)
            ):
                return None
            raise
        except errors.EntryNotFoundError:
            return None


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def bytes_to_fetch(repo: str, filenames: Sequence[str], revision: str | None) -> int:
    """Returns the size of those of the files that the cache lacks."""
    if is_offline():
        return 0
    return sum(_bytes_to_fetch(cache_folder(), repo, name, revision) for name in filenames)


def _bytes_to_fetch(cache: Path, repo: str, filename: str, revision: str | None) -> int:
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    options = _accepted_by(get_hf_file_metadata, retry_on_errors=True)
    with _explaining(repo, filename):
        if cache_knows(repo, filename, revision):
            return 0
        try:
            file = get_hf_file_metadata(hf_hub_url(repo, filename, revision=revision), **options)
        except errors.HfHubHTTPError as error:
            if _says_absent(error):
                return 0
            raise
    # A file is stored by its hash, so one that an earlier commit had is not fetched again.
    blob = cache / f"models--{repo.replace('/', '--')}" / "blobs" / str(file.etag)
    return 0 if blob.exists() else file.size or 0


def _says_absent(error: BaseException | None) -> bool:
    """Whether it is a 404 for the file. A mirror's lacks the header that the client looks for."""
    from huggingface_hub import errors

    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    return status_of(error) == HTTPStatus.NOT_FOUND


def status_of(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind an error, if there is one."""
    return getattr(getattr(error, "response", None), "status_code", None)


def cache_knows(repo: str, filename: str, revision: str | None) -> bool:
    """Whether the cache holds the file, or the hub's earlier answer that there is none."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(repo, filename, revision=revision) is not None


def _accepted_by(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Returns those of the keywords that this version of huggingface_hub has."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


@contextlib.contextmanager
def _explaining(repo: str, filename: str) -> Iterator[None]:
    """Turns a failed request into an error that says whether to wait or to mend the name."""
    from huggingface_hub import errors

    unavailable = f"{repo} is no folder here, and cannot be had from the hub"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{unavailable}: it is gated. Accept its licence on the hub, and run `hf auth login`."
        ) from None
    except errors.HFValidationError as error:
        raise UserError(f"{unavailable}: {first_line(error)}. Check the name.") from None
    except (errors.HTTPError, OSError) as error:  # the first is the HTTP client's own
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if getattr(cause, "errno", None) and not isinstance(cause, ConnectionError | TimeoutError):
            raise  # of the cache's disk
        detail = first_line(cause or error)
        status = status_of(cause)
        if status and not is_transient(status):
            raise UserError(
                f"{unavailable}: {detail}. "
                "Check the name, and for a private model run `hf auth login`."
            ) from None
        problem = f"answered {status}" if status else f"did not answer ({detail})"
        raise UserError(
            f"{repo} is no folder here, and the hub {problem} when asked for its {filename}. Try "
            "again later; what was downloaded is kept. To use only what is cached, set "
            "HF_HUB_OFFLINE=1."
        ) from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
