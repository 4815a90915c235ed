"""A loopback server that gives the same files as a web server, S3, Google Cloud Storage and the Hugging Face Hub."""

import hashlib
import json
import re
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

SECRET = "not-a-real-secret"
REPO = "owner/corpus"


class FileServer(ThreadingHTTPServer):
    """Serves `files`, a dict from names to bytes. On the Hub it serves what `commit` has recorded.

    `fault(request)` may give a status and headers to answer with, or "cut" for a body that breaks off.
    """

    request_queue_size = 256

    def __init__(self, files=None, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.delay, self.commits = files or {}, delay, {}
        self.fault, self.has_ranges = lambda request: None, True
        self.requests, self.sent = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up when their loader is closed."""

    def commit(self):
        name = hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()
        self.commits[name] = self.commits["main"] = dict(self.files)
        self.head = name
        return name

    def source(self, protocol, kind, pattern):
        """A config entry for the files that match a pattern, in which `*` stands for a part of a name."""
        if protocol == "http":
            names = [name for name in sorted(self.files) if re.fullmatch(pattern.replace("*", "[^/]*"), name)]
            return {"path": kind, "data_files": [f"{self.url}/bucket/{name}" for name in names]}
        options = {
            "s3": {"key": "testing", "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}},
            "gs": {"token": "anon", "project": "testing"},
        }[protocol] | {"endpoint_url": self.url}
        return {"path": kind, "data_files": f"{protocol}://bucket/{pattern}", "storage_options": options}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        path, query = unquote(parts.path), dict(parse_qsl(parts.query))
        server.requests.append(request := f"{self.command} {unquote(self.path)} {self.headers.get('Range', '')}")
        threading.Event().wait(server.delay)
        self._fault = server.fault(request)
        if isinstance(self._fault, tuple):
            self._answer(self._fault[0], b"", self._fault[1])
        elif match := re.fullmatch(rf"/(api/)?datasets/{REPO}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path):
            self._hub(match[2], match[3] or "main", match[4], query)
        elif match := re.fullmatch(r"(/download)?/storage/v1/b/bucket/o/?(.*)", path):
            self._google(match[1], match[2], query)
        elif path.rstrip("/") == "/bucket":
            self._s3_listing(query)
        else:
            self._file(server.files.get(path.removeprefix("/bucket/")))

    do_HEAD = do_GET

    def _hub(self, verb, revision, name, query):
        if (files := self.server.commits.get(revision)) is None:
            return self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit = self.server.head if revision == "main" else revision
        if verb == "resolve":
            missing = {} if name in files else {"X-Error-Code": "EntryNotFound"}
            return self._file(files.get(name), {"X-Repo-Commit": commit} | missing)
        if verb != "tree":
            return self._json({"id": REPO, "sha": commit})
        prefix = name and f"{name}/"
        names, folders = _below(files, prefix, "/")
        if query.get("recursive", "").lower() == "true":
            names = _below(files, prefix, None)[0]
        if not names + folders:
            return self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        entries = [{"type": "file", "path": each, "size": len(files[each]), "oid": "0"} for each in names]
        return self._json(entries + [{"type": "directory", "path": each[:-1], "oid": "0"} for each in folders])

    def _google(self, is_download, name, query):
        files = self.server.files

        def entry(name):
            return {"name": name, "bucket": "bucket", "size": str(len(files[name])), "generation": _tag(files[name])}

        if is_download or (name and name not in files):
            return self._file(files.get(name))
        names, folders = _below(files, query.get("prefix", ""), query.get("delimiter"))
        listing = {"kind": "storage#objects", "items": list(map(entry, names)), "prefixes": folders}
        return self._json(entry(name) if name else listing)

    def _s3_listing(self, query):
        files = self.server.files
        names, folders = _below(files, query.get("prefix", ""), query.get("delimiter"))
        entries = [
            f'<Contents><Key>{name}</Key><Size>{len(files[name])}</Size><ETag>"{_tag(files[name])}"</ETag></Contents>'
            for name in names
        ]
        entries += [f"<CommonPrefixes><Prefix>{each}</Prefix></CommonPrefixes>" for each in folders]
        body = f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>"
        self._answer(200, body.encode(), {})

    def _file(self, content, headers=None):
        if content is None:
            return self._answer(404, b"", headers or {})
        status, headers = 200, {"ETag": f'"{_tag(content)}"'} | (headers or {})
        span = self.headers.get("Range") or self.headers.get("x-ms-range") or ""
        if self.server.has_ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", span)):
            start, last = int(match[1]), min(int(match[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
            status, content = 206, content[start : last + 1]
        if self.command == "GET":
            self.server.sent.append(len(content) // (2 if self._fault == "cut" else 1))
        return self._answer(status, content, headers)

    def _json(self, value):
        self._answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self._fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")


def _below(files, prefix, delimiter):
    """The files whose names begin with a prefix. With a delimiter, those in deeper folders give only their folder."""
    rests = [name.removeprefix(prefix) for name in sorted(files) if name.startswith(prefix)]
    folders = {prefix + rest.partition("/")[0] + "/" for rest in rests if delimiter and "/" in rest}
    return [prefix + rest for rest in rests if not (delimiter and "/" in rest)], sorted(folders)


def _tag(content):
    return str(zlib.crc32(content[:4096]) + len(content))
