"""Google Cloud Storage in a folder, beneath the real gcsfs and Orbax, for several processes.

It replaces only gcsfs's request function, the look-ups of a bucket's kind and TensorStore's driver.
"""

import os
import re
import socket
import uuid
from datetime import UTC, datetime
from json import dumps, loads
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

ROOT_VARIABLE = "FAKE_GCS_ROOT"


class Service:
    """The part of the JSON API that gcsfs uses. An object is a file; an empty folder is nothing."""

    def __init__(self, root):
        self.root = root

    def request(self, method, url, headers, data, query):
        """Returns the response's headers and content."""
        address = urlsplit(url)
        query = query | {key: values[0] for key, values in parse_qs(address.query).items()}
        if address.path.startswith("/batch"):
            return self.delete_several(data)
        route = [unquote(part) for part in address.path.partition("/b/")[2].split("/")]
        match method, route:
            case "GET", [bucket] | [bucket, ""]:
                return {}, {"kind": "storage#bucket", "name": bucket}
            case "GET", [bucket, "o"]:
                return {}, self.listing(bucket, query.get("prefix") or "", query.get("delimiter"))
            case "GET", [bucket, "o", key] if query.get("alt") == "media":
                first, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
                return {}, self.file(bucket, key).read_bytes()[
                    int(first) : int(last) + 1 if last else None
                ]
            case "GET", [bucket, "o", key]:
                return {}, self.describe(bucket, key)
            case "DELETE", [bucket, "o", key]:
                self.file(bucket, key).unlink()
                return {}, b""
            case "POST", [bucket, "o"] if query["uploadType"] == "resumable":
                return {"Location": url.replace("?", "?uploadType=chunk&")}, b""
            case "POST", [bucket, "o"] if query["uploadType"] == "chunk":
                assert not headers["Content-Range"].endswith("*"), "Only whole uploads are served."
                return {}, self.put(bucket, query["name"], bytes(data or b""))
            case "POST", [bucket, "o"]:
                _, description, content = bytes(data).split(b"\n\n", 2)
                key = loads(description.split(b"\n--")[0])["name"]
                return {}, self.put(bucket, key, content.rpartition(b"\n--")[0])
            case "POST", [bucket, "o", key, "moveTo", "o", target]:
                moved = self.put(bucket, target, self.file(bucket, key).read_bytes())
                self.file(bucket, key).unlink()
                return {}, moved
            case "POST", [bucket, "o", key, "rewriteTo", "b", other, "o", target]:
                return {}, {
                    "done": True,
                    "resource": self.put(other, target, self.file(bucket, key).read_bytes()),
                }
        raise NotImplementedError(f"{method} {url}")

    def file(self, bucket, key):
        path = self.root / bucket / key
        if not path.is_file():
            raise FileNotFoundError(key)
        return path

    def describe(self, bucket, key):
        status = self.file(bucket, key).stat()
        time = datetime.fromtimestamp(status.st_mtime, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        facts = {
            "kind": "storage#object",
            "bucket": bucket,
            "name": key,
            "size": str(status.st_size),
        }
        return facts | {"generation": str(status.st_mtime_ns), "updated": time, "timeCreated": time}

    def put(self, bucket, key, content):
        upload = self.root / uuid.uuid4().hex
        upload.write_bytes(content)
        (self.root / bucket / key).parent.mkdir(parents=True, exist_ok=True)
        upload.replace(self.root / bucket / key)
        return self.describe(bucket, key)

    def listing(self, bucket, prefix, delimiter):
        items, prefixes = [], set()
        for folder, _, names in os.walk(self.root / bucket):
            for key in (os.path.relpath(Path(folder, name), self.root / bucket) for name in names):
                if not key.startswith(prefix) or key.endswith(".__lock"):  # the file driver's own
                    continue
                child, slash, _ = key.removeprefix(prefix).partition("/")
                if delimiter and slash:
                    prefixes.add(f"{prefix}{child}/")
                    continue
                try:
                    items.append(self.describe(bucket, key))
                except FileNotFoundError:  # another process has just removed it
                    continue
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def delete_several(self, text):
        answers = []
        for bucket, key in re.findall(r"DELETE /storage/v1/b/([^/]+)/o/([^ ?]+)", text):
            try:
                self.file(bucket, unquote(key)).unlink()
                answers.append("HTTP/1.1 204 No Content")
            except FileNotFoundError:
                answers.append('HTTP/1.1 404 Not Found\n\n{"error": {"message": "No such object"}}')
        content = "".join(f"--part\n{answer}\n" for answer in answers) + "--part--"
        return {"Content-Type": "multipart/mixed; boundary=part"}, content.encode()


def install(root):
    """Serves `gs://BUCKET/KEY` from `root/BUCKET/KEY`, for the rest of the process."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "This needs a namespace with no network."
    )
    import fsspec
    from gcsfs import core, extended_gcsfs
    from orbax.checkpoint._src.path import gcs_utils

    service = Service(root)

    async def request(self, method, path, *args, headers=None, json=None, data=None, **query):
        data = data.getvalue() if hasattr(data, "getvalue") else data
        headers, content = service.request(
            method, self._format_path(path, args), headers or {}, data, query
        )
        return (
            200,
            headers,
            None,
            content if isinstance(content, bytes) else dumps(content).encode(),
        )

    def file_driver(path):
        return {"driver": "file", "path": f"{root}/{str(path).removeprefix('gs://')}"}

    fsspec.config.conf["gcs"] = {"token": "anon"}
    core.GCSFileSystem._request = request
    layout = extended_gcsfs.BucketLayout.UNKNOWN
    extended_gcsfs.ExtendedGcsFileSystem._get_bucket_layout = mock.AsyncMock(return_value=layout)
    gcs_utils._get_bucket_info = lambda _: gcs_utils._BucketInfo()
    gcs_utils.get_kvstore_for_gcs = file_driver
