"""Reading ranges of a file that stays on the hub or in a bucket."""

import abc
import contextlib
import itertools
import re
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import numpy as np

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.hub.downloads import first_line, is_transient
from easydel_like.io.buckets import file_system

MOST_FAILURES = 10  # in a row, without a byte between them
LONGEST_PAUSE_SECONDS = 300  # the hub counts requests over so long
USUAL_PAUSES = (0, 1, 2, 4, 8, 15, 30, 60)
CHUNK_BYTES = 2**18
BUCKET_BLOCK_BYTES = 2**25  # a bucket's client gives a range whole or not at all
START_BYTES = 2**17  # enough for nearly any header


class Busy(Exception):
    """The server asks for another try, perhaps after so many seconds."""

    def __init__(self, status: int, seconds: float | None) -> None:
        super().__init__(f"the answer was {status}")
        self.seconds = seconds


class RemoteFile(abc.ABC):
    """A file that is never copied to the disk.

    Attributes:
      size: Its bytes, which are known once `exists` has been asked.
      held: Ranges that have been fetched ahead of their use, by their first byte.
    """

    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        self.size = 0
        self.held: dict[int, np.ndarray] = {}
        self._start = np.empty(0, np.uint8)  # kept, since the header is read again and again

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    @abc.abstractmethod
    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        """Yields a range's bytes as they come, and sets `size`."""

    def exists(self) -> bool:
        """Fetches the file's start, and returns whether there is such a file."""
        start = np.empty(START_BYTES, np.uint8)
        try:
            self._start = start[: self._fetch(start, 0)]
        except FileNotFoundError:
            return False
        return True

    def keep_start(self, length: int) -> None:
        """Makes sure that so many of the first bytes are never fetched again."""
        if length > len(self._start):
            self._start = np.concatenate([self._start, self.read(len(self._start), length)])

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns a range of bytes, from memory if they are held."""
        for first, content in [*self.held.items(), (0, self._start)]:
            if first <= start and stop <= first + len(content):
                return content[start - first : stop - first]
        content = np.empty(stop - start, np.uint8)
        self.read_into(content, start)
        return content

    def read_into(self, target: np.ndarray, start: int) -> None:
        """Fills an array with the bytes from `start` on."""
        with contextlib.suppress(FileNotFoundError):
            if self._fetch(target, start) == len(target):
                return
        raise UserError(f"{self} was changed or removed while it was read. Run again.")

    def _fetch(self, target: np.ndarray, start: int) -> int:
        """Returns how many bytes there were. After a failure, it goes on from where it stopped."""
        filled = 0
        failures = 0
        while True:
            try:
                for chunk in self._chunks(start + filled, start + len(target)):
                    target[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    filled += len(chunk)
                    failures = 0
                if filled == len(target) or start + filled >= self.size:
                    return filled
                raise ConnectionError("the answer ended early")
            except (UserError, FileNotFoundError):
                raise
            except Exception as error:  # each HTTP client and each bucket's raises its own kinds
                failures += 1
                self._pause(error, failures)

    def _pause(self, error: Exception, failures: int) -> None:
        if failures >= MOST_FAILURES:
            raise UserError(
                f"{self} could not be read in {failures} tries: {first_line(error)}. Try again "
                "later."
            ) from None
        usual = USUAL_PAUSES[min(failures, len(USUAL_PAUSES)) - 1]
        asked = error.seconds if isinstance(error, Busy) else None
        seconds = min(max(asked or 0, usual), LONGEST_PAUSE_SECONDS)
        log.info("Reading %s goes on in %.0f s, since %s.", self, seconds, first_line(error))
        time.sleep(seconds)


class HubFile(RemoteFile):
    """A file of a model on the hub, at one commit."""

    def __init__(self, repo: str, name: str, revision: str | None) -> None:
        super().__init__(repo, name)
        self._revision = revision

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        with self._request(f"bytes={start}-{stop - 1}") as (response, chunks):
            self._check(response)
            self.size = int(response.headers["Content-Range"].rpartition("/")[2])
            yield from chunks

    @contextlib.contextmanager
    def _request(self, span: str) -> Iterator[tuple[Any, Iterator[bytes]]]:
        from huggingface_hub import constants, get_session, hf_hub_url, utils

        url = hf_hub_url(self.folder, self.name, revision=self._revision)
        headers = utils.build_hf_headers() | {"Range": span, "Accept-Encoding": "identity"}
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        client: Any = get_session()
        if callable(client.stream):  # httpx, which huggingface_hub uses from its version 1 on
            with client.stream("GET", url, follow_redirects=True, **options) as response:
                yield response, response.iter_bytes()
        else:
            with client.get(url, stream=True, **options) as response:
                yield response, response.iter_content(CHUNK_BYTES)

    def _check(self, response: Any) -> None:
        status = response.status_code
        if status == HTTPStatus.PARTIAL_CONTENT:
            return
        if status == HTTPStatus.NOT_FOUND:
            raise FileNotFoundError(str(self))
        if is_transient(status):
            reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
            seconds = reset[1] if reset else response.headers.get("Retry-After", "")
            raise Busy(status, int(seconds) if seconds.isdigit() else None)
        remedy = "For a gated or private model, run `hf auth login` on every host."
        if status == HTTPStatus.OK:
            remedy = "This mirror sends only whole files, so copy the model to a bucket."
        raise UserError(f"The hub answered {status} when asked for a part of {self}. {remedy}")


class BucketRanges(RemoteFile):
    """A file at an address that fsspec knows."""

    def exists(self) -> bool:
        with file_system(str(self)) as self._client:
            self._client.invalidate_cache(str(self))
            try:
                self.size = self._client.info(str(self))["size"]
            except FileNotFoundError:
                return False
        return super().exists()

    def _chunks(self, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop, self.size)
        for first, last in itertools.pairwise([*range(start, stop, BUCKET_BLOCK_BYTES), stop]):
            block = self._client.cat_file(str(self), start=first, end=last)
            yield block
            if len(block) < last - first:
                return
