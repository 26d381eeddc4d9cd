"""An export in the making, which is moved into place only when it is whole."""

from collections.abc import Mapping

from etils import epath

from easydel_like.console import log
from easydel_like.hub.export_files import Replacement, plan_replacement, remove_export
from easydel_like.hub.files import CONFIGS
from easydel_like.io.durable import write_durably
from easydel_like.io.ledger import Fingerprint, Ledger, files_in_the_way
from easydel_like.io.paths import is_remote

STAGING = ".unfinished-export"


class Staging:
    """A hidden folder inside an export's destination. The first host alone calls its methods.

    Files are staged under numbers, so that none can be taken for a part of a model.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self.path = folder / STAGING

    def _replacement(self, files: Mapping[str, bytes]) -> Replacement:
        replacement = plan_replacement(self._folder, files)
        if replacement.in_the_way:
            raise files_in_the_way(self._folder, replacement.in_the_way)
        return replacement

    def begin(self, files: Mapping[str, bytes]) -> None:
        """Makes an empty staging folder, unless a file of the user's is in the way."""
        self._replacement(files)
        self.discard()
        self.path.mkdir(parents=True, exist_ok=True)

    def discard(self) -> None:
        if self.path.is_dir():
            self.path.rmtree()

    def publish(self, shards: Mapping[str, Fingerprint], files: Mapping[str, bytes]) -> None:
        """Moves the export into place. An earlier one goes only when all of this is on the disk."""
        names = list(shards)
        fingerprints = list(shards.values())
        replacement = self._replacement(files)
        written = files.keys() - replacement.kept
        # The config comes last, since it is the sign of a whole export.
        for name in sorted(written, key=lambda name: (name in CONFIGS, name)):
            write_durably(self.path / str(len(names)), files[name])
            fingerprints.append(Fingerprint.of(files[name]))
            names.append(name)
        remove_export(self._folder, replacement.removed)
        self._record(dict(zip(names, fingerprints, strict=True)), replacement.kept)
        for number, name in enumerate(names):
            if "/" in name and is_remote(self._folder):  # a move needs its folder to exist
                write_durably(self._folder / name, files[name])
            else:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / str(number)).replace(self._folder / name)
        for name in sorted(replacement.kept & files.keys()):
            path = self._folder / name
            if not Fingerprint.of(files[name]).matches(path):
                log.warning("%s is yours, and is left in place of the export's.", path)

    def _record(self, staged: dict[str, Fingerprint], kept: set[str]) -> None:
        """Enters the staged files in the ledger. A kept file stays whose it was."""
        ledger = Ledger.read(self._folder)
        earlier = {name: entry for name, entry in (ledger.export or {}).items() if name in kept}
        ledger.export = earlier | staged
        ledger.write()
