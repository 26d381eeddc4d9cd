"""Uploading an export to the Hugging Face hub.

huggingface_hub is slow to import, so each function imports it when it is called.
"""

import contextlib
import os
import shlex
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO, NamedTuple

from etils import epath

from easydel_core.errors import UserError, some_of
from easydel_like.console import log
from easydel_like.hub.downloads import first_line, is_offline, is_transient, status_of
from easydel_like.hub.export_files import METADATA_FILE, RESERVED, WEIGHT_FILES, holds_export
from easydel_like.hub.files import CONFIGS
from easydel_like.io.buckets import BucketFile
from easydel_like.io.ledger import Ledger
from easydel_like.io.paths import is_remote

MERGED = "merged"
PAUSES = (2, 10, 60)  # in seconds, between the tries at a file
LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class Repository(NamedTuple):
    """A model's repository on the hub, which need not exist yet."""

    name: str  # with its owner
    private: bool
    files: list[str]  # that it holds now


def writable_repository(name: str, *, private: bool) -> Repository:
    """Checks the token and the repository, and changes nothing on the hub."""
    from huggingface_hub import HfApi, errors, get_token, utils

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        raise UserError(f"hub_model_id is {name!r}: expected NAME or OWNER/NAME.") from None
    if is_offline():
        raise UserError(f"HF_HUB_OFFLINE is set, so nothing can be uploaded to {name}. Unset it.")
    token = get_token()
    if not token:
        raise UserError(f"There is no token to upload to {name} with. {LOG_IN}")
    api = HfApi(token=token)
    try:
        account = api.whoami(token)
        name = _with_owner(name, account)
        try:
            existing = api.model_info(name)
        except errors.RepositoryNotFoundError:
            return Repository(name, private, [])
    except (errors.HTTPError, OSError) as error:  # the first is the HTTP client's own
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise UserError(f"The hub does not accept the token. {LOG_IN}") from None
        raise UserError(
            f"The hub could not check the token ({first_line(error)}). Try again, or set "
            "push_to_hub: false and run `easydel-like upload` later."
        ) from None
    files = [file.rfilename for file in existing.siblings or ()]
    if private and not existing.private:
        raise UserError(
            f"{name} is public. To publish the model there, set hub_private_repo: false, or give "
            "`upload` the flag --public."
        )
    if METADATA_FILE not in files and (others := [x for x in files if _is_model_file(x)]):
        raise UserError(
            f"{name} holds a model that easydel-like did not write ({some_of(others)}), and it is "
            "never replaced. Choose another hub_model_id."
        )
    return Repository(name, private, files)


def _with_owner(name: str, account: dict) -> str:
    """Returns a repository's whole name, if the account's token may write there."""
    owner, _, model = name.rpartition("/")
    owner = owner or account["name"]
    access = (account.get("auth") or {}).get("accessToken") or {}
    may_write = access.get("role") != "read"
    if scopes := access.get("fineGrained"):
        granted = [x for scope in scopes.get("scoped") or () for x in scope.get("permissions", ())]
        may_write = any(x.startswith("repo.") and x.endswith("write") for x in granted)
    if not may_write:
        raise UserError(f"The token may not write to a repository. {LOG_IN}")
    organisations = (x["name"] for x in account.get("orgs", ()) if x.get("roleInOrg") != "read")
    owners = [account["name"], *organisations]
    # A fine-grained token need not show its account's organisations.
    if not scopes and owner.lower() not in map(str.lower, owners):
        raise UserError(
            f"hub_model_id is {name}, but the token can write only to {some_of(owners, 8)}. Change "
            "the owner, or log in to another account."
        )
    return f"{owner}/{model}"


def upload_export(folder: epath.Path, repository: Repository) -> str:
    """Uploads a folder's export and its merged model in one commit, and returns the address.

    Checkpoints, metrics and the user's own files stay behind. The weights go first, a file at a
    time. The hub keeps them by their hashes, so a second call sends only those that it lacks.

    Raises:
      OSError: The upload failed. Nothing in the folder has changed.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    names = exported_files(folder)
    # An earlier upload's weights or config would be loaded in place of these.
    stale = [name for name in repository.files if _is_model_file(name) and name not in names]
    api = HfApi()
    try:
        with contextlib.ExitStack() as opened:
            address = api.create_repo(repository.name, private=repository.private, exist_ok=True)
            added = [CommitOperationAdd(name, _readable(folder / name, opened)) for name in names]
            for operation in added:
                if WEIGHT_FILES.fullmatch(Path(operation.path_in_repo).name):
                    _with_retries(partial(api.preupload_lfs_files, repository.name, [operation]))
            removed = [CommitOperationDelete(name) for name in stale]
            api.create_commit(
                repository.name, [*added, *removed], commit_message="Upload the model"
            )
    except Exception as error:  # the HTTP client, the storage client and a bucket raise their own
        raise failed_upload(folder, repository.name, error, private=repository.private) from None
    log.info("Uploaded %s to %s.", folder, address)
    return str(address)


def failed_upload(folder: epath.Path, name: str, cause: Exception, *, private: bool) -> OSError:
    """Returns the error that says how to try again."""
    command = [
        "easydel-like",
        "upload",
        os.fspath(folder),
        name,
        *([] if private else ["--public"]),
    ]
    return OSError(
        f"The upload to {name} failed ({first_line(cause)}). The result is safe in {folder}. "
        f"To try again, run `{shlex.join(command)}`."
    )


def exported_files(folder: epath.Path) -> list[str]:
    """Returns the names of the files of a folder's export, with those of its merged model."""
    ledger = Ledger.read(folder)
    if not holds_export(folder) or not ledger.export:
        raise UserError(
            f"{folder} holds no export to upload. Write one with `easydel-like export`."
        )
    names = _export_names(folder)
    merged = Ledger.read(folder / MERGED).origin
    # A merged model that an earlier run, or an earlier step, left there stays behind.
    own = ledger.origin
    is_same = merged and own and (merged.run, merged.step) == (own.run, own.step)
    if is_same and holds_export(folder / MERGED):
        names += [f"{MERGED}/{name}" for name in _export_names(folder / MERGED)]
    return names


def _export_names(folder: epath.Path) -> list[str]:
    """Returns the recorded files, and a tokenizer's that the export found there and kept."""
    recorded = Ledger.read(folder).export or {}
    if lost := [x for x in recorded if not (folder / x).exists() and _is_model_file(x)]:
        raise UserError(f"{folder} lacks {some_of(lost)}. Export the model again.")
    inside = [name for name in recorded if not os.path.isabs(name) and ".." not in name]
    return sorted(name for name in {*inside, *RESERVED} if (folder / name).exists())


def _is_model_file(path: str) -> bool:
    name = path.removeprefix(f"{MERGED}/")
    return name in CONFIGS or bool(WEIGHT_FILES.fullmatch(name))


def _readable(path: epath.Path, opened: contextlib.ExitStack) -> str | BinaryIO:
    """Returns a file as the hub's client takes it. One in a bucket is read where it is."""
    name = os.fspath(path)
    return opened.enter_context(BucketFile(name).open()) if is_remote(name) else name


def _with_retries(send: Callable[[], None]) -> None:
    for seconds in PAUSES:
        try:
            return send()
        except Exception as error:  # the HTTP client and the storage client raise their own
            status = status_of(error)
            if status and not is_transient(status):
                raise
            log.info("The upload goes on in %d s, after: %s", seconds, first_line(error))
            time.sleep(seconds)
    return send()
