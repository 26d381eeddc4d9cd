"""An object store in a dict. Like a bucket, it has no folders but the prefixes of its objects."""

import contextlib
import io
import zlib
from typing import ClassVar
from unittest import mock

import fsspec
from etils import epath


class _Upload(io.BytesIO):
    def __init__(self, objects, name):
        super().__init__()
        self._objects, self._name = objects, name

    def close(self):
        if not self.closed:
            self._objects[self._name] = self.getvalue()
        super().close()


class Bucket(fsspec.AbstractFileSystem):
    protocol, cachable = "az", False

    objects: ClassVar = {}

    def ls(self, path, detail=True, **_):
        path, found = self._strip_protocol(path), {}
        for name, content in self.objects.items():
            if name == path or name.startswith(path + "/"):
                child = "/".join(name.split("/")[: path.count("/") + 2])
                found[child] = {
                    "name": child,
                    "size": len(content),
                    "etag": zlib.crc32(content),
                    "type": "file" if child == name else "directory",
                }
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def _open(self, path, mode="rb", **_):
        if "w" in mode:
            return _Upload(self.objects, path)
        if path not in self.objects:
            raise FileNotFoundError(path)
        file = io.BytesIO(self.objects[path])
        file.size = len(self.objects[path])
        return file

    def _rm(self, path):
        self.objects.pop(self._strip_protocol(path), None)

    def cp_file(self, source, target, **_):
        if not self.isdir(source):
            self.objects[self._strip_protocol(target)] = self.objects[self._strip_protocol(source)]


fsspec.register_implementation(Bucket.protocol, Bucket, clobber=True)


@contextlib.contextmanager
def bucket():
    """Gives a folder's address and the objects, under a scheme that has no client here."""
    store, local = Bucket(), fsspec.filesystem("file")
    with (
        mock.patch.dict("os.environ", EPATH_USE_TF="0"),
        mock.patch.object(Bucket, "objects", {}),
        mock.patch.object(
            epath.backend.fsspec_backend, "fs", lambda path: store if "://" in str(path) else local
        ),
    ):
        yield epath.Path("az://fake/run"), store.objects
