"""`upload`: an export onto the Hugging Face hub, on request or at the end of a run."""

import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import TypeVar

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.hub import uploads
from easydel_like.io.paths import as_path
from easydel_like.runtime.hosts import from_all_hosts, together

SECONDS_BETWEEN_REPORTS = 2

Result = TypeVar("Result")


def upload(folder: str | os.PathLike[str], hub_model_id: str, *, private: bool = True) -> str:
    """Uploads a folder's export to the hub, without its checkpoints, metrics or other files.

    Args:
      folder: A run's `output_dir`, or a folder that `export` or `Trainer.save` wrote.
      hub_model_id: The repository, as OWNER/NAME, or as NAME in the token's own account.
      private: Whether a new repository is private. If true, a public one is refused.

    Returns:
      The repository's address.

    Raises:
      UserError: There is no export, or the token or the repository will not do.
      OSError: The upload failed. The folder is as it was.

    Example:
      >>> easydel_like.upload("model-out", "my-name/my-model")
    """
    path = as_path(folder)
    uploads.exported_files(path)  # refuses a wrong folder before the hub is asked
    return uploads.upload_export(path, uploads.writable_repository(hub_model_id, private=private))


def check_upload(config: RunConfig, folder: epath.Path) -> None:
    """Refuses, before any work, an upload that is asked for and would fail. All hosts call it."""
    if name := _repository_name(config, folder):

        def check() -> None:
            if jax.process_index() == 0:
                uploads.writable_repository(name, private=config.hub_private_repo)

        together(check)


def upload_result(config: RunConfig, folder: epath.Path) -> None:
    """Uploads a folder's export from the first host, if that is asked for. All hosts call it."""
    name = _repository_name(config, folder)
    if not name:
        return

    def send() -> None:
        private = config.hub_private_repo
        try:
            upload(folder, name, private=private)
        except UserError as error:  # it passed at the start, so it is no mistake in the settings
            raise uploads.failed_upload(folder, name, error, private=private) from None

    on_first_host(send)


def on_first_host(action: Callable[[], Result]) -> Result | None:
    """Runs a long action on the first host, and returns its result there. All hosts call it.

    That host keeps telling the others whether it is done. Hosts that simply waited, or left, would
    time out and take it down with them.
    """
    if jax.process_count() == 1:
        return action()
    outcome: Future[Result | None] = Future()

    def run() -> None:
        try:
            outcome.set_result(action() if jax.process_index() == 0 else None)
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    while not all(from_all_hosts(outcome.done())):
        wait([outcome], SECONDS_BETWEEN_REPORTS)
    return together(outcome.result)


def _repository_name(config: RunConfig, folder: epath.Path) -> str | None:
    if config.push_to_hub is None:
        return config.hub_model_id
    return (config.hub_model_id or folder.name) if config.push_to_hub else None
