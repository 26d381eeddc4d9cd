"""`upload`: an export onto the Hugging Face hub, on request or at the end of a run."""

import os

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.hub import uploads
from easydel_like.io.paths import as_path
from easydel_like.runtime.background import on_first_host
from easydel_like.runtime.hosts import together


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


def _repository_name(config: RunConfig, folder: epath.Path) -> str | None:
    if config.push_to_hub is None:
        return config.hub_model_id
    return (config.hub_model_id or folder.name) if config.push_to_hub else None
