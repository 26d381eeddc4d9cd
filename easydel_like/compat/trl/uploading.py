"""TRL's `hub_` settings, as an upload of the run's export."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from functools import partial
from typing import Self

from easydel_core.errors import UserError
from easydel_like.api.uploading import check_upload, upload, upload_result
from easydel_like.compat.trl.arguments import BaseConfig
from easydel_like.config import RunConfig
from easydel_like.io.paths import as_path
from easydel_like.runtime.background import on_first_host


@dataclasses.dataclass(frozen=True)
class Upload:
    """An upload of `output_dir`.

    Its keys stay out of the run's own configuration, so that the token is in force only here.
    """

    config: RunConfig
    token: str | None = dataclasses.field(repr=False)

    @classmethod
    def of(cls, args: BaseConfig, config: RunConfig) -> Self:
        """Reads the settings. Without `hub_model_id`, the repository has the folder's name."""
        if args.hub_revision not in (None, "main"):
            raise UserError(
                f"hub_revision is {args.hub_revision!r}, but uploads go to the main branch. Choose "
                "another hub_model_id, or use `hf upload --revision` on output_dir."
            )
        keys = {
            "push_to_hub": True,
            "hub_model_id": args.hub_model_id
            or os.path.basename(os.path.abspath(config.output_dir)),
            "hub_private_repo": args.hub_private_repo is not False,
        }
        return cls(config.replace(**keys), args.hub_token)

    def check(self) -> None:
        """Refuses a token or a repository that will not do. All hosts call it."""
        with self._logged_in():
            check_upload(self.config, as_path(self.config.output_dir))

    def send_result(self) -> None:
        """Uploads a finished run. A failure's message says how to try again."""
        with self._logged_in():
            upload_result(self.config, as_path(self.config.output_dir))

    def send(self) -> str | None:
        """Uploads, and returns the repository's address on the first host. All hosts call it."""
        config = self.config
        assert config.hub_model_id
        send = partial(upload, config.output_dir, config.hub_model_id)
        with self._logged_in():
            return on_first_host(partial(send, private=config.hub_private_repo))

    @contextlib.contextmanager
    def _logged_in(self) -> Iterator[None]:
        """Lends the hub's client the token, through the variable that it reads at each call."""
        if not self.token:
            yield
            return
        earlier = os.environ.get("HF_TOKEN")
        os.environ["HF_TOKEN"] = self.token
        try:
            yield
        finally:
            if earlier is None:
                del os.environ["HF_TOKEN"]
            else:
                os.environ["HF_TOKEN"] = earlier
