"""A folder served on loopback, as a web server does it and as S3 does, with the faults of a network."""

import base64
import html
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

USER, PASSWORD = "dummy-user", "dummy/p@ss"


class FileServer(ThreadingHTTPServer):
    """Its first folders are also buckets. `fault` is given each range's bytes, and returns a `Reply`.

    The file NAME@ID is the version ID of the file NAME.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"

    def reset(self, root):
        self.root, self.fault, self.needs_login, self.knows_ranges = root, Reply, False, True
        self.retry_after = None  # with a value, every request gets status 429
        self.redirects = {}  # from a path to a location
        self.proxied = []  # the addresses that it was asked for as a proxy. It answers them itself
        self.sent, self.queries = [], []  # a file's name and a range; what followed each path

    def handle_error(self, request, client_address):
        """Clients hang up."""


class Reply:
    """`promised` above the size of `data` is a connection that drops."""

    def __init__(self, data, promised=None, status=206):
        self.data, self.promised, self.status = data, len(data) if promised is None else promised, status


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path, query = server.root / unquote(url.path).lstrip("/"), parse_qs(url.query)
        server.queries.append(url.query)
        if url.netloc:
            server.proxied.append(url.netloc)
        if "versionId" in query:
            path = path.with_name(f"{path.name}@{query['versionId'][0]}")
        if server.retry_after:
            self._send(429, b"", {"Retry-After": server.retry_after})
        elif url.path in server.redirects:
            self._send(302, b"", {"Location": server.redirects[url.path]})
        elif server.needs_login and not self._is_logged_in():
            self._send(403, b"<Error><Code>AccessDenied</Code><Message>No</Message></Error>")
        elif "list-type" in query:
            self._send(200, _bucket_listing(path, query.get("prefix", [""])[0]))
        elif path.is_dir() and not self._is_s3():
            self._send(200, _page(path), {"Content-Type": "text/html"})
        elif path.is_file():
            self._send_file(path)
        else:
            self._send(404, b"<Error><Code>NoSuchKey</Code><Message>No</Message></Error>")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _is_s3(self):
        return self.headers.get("Authorization", "").startswith("AWS4")

    def _is_logged_in(self):
        given = self.headers.get("Authorization", "")
        basic = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        return given == f"Basic {basic}" or f"Credential={USER}/" in given

    def _send_file(self, path):
        content, asked = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and self.server.knows_ranges and int(asked[1]) >= len(content):
            self._send(416, b"<Error><Code>InvalidRange</Code><Message>No</Message></Error>")
            return
        if asked and self.server.knows_ranges:
            start, reply = int(asked[1]), self.server.fault(content[int(asked[1]) : int(asked[2]) + 1])
            headers = {"Content-Range": f"bytes {start}-{start + reply.promised - 1}/{len(content)}"}
        else:
            start, reply, headers = 0, Reply(content, status=200), {}
        if self.command == "GET":
            self.server.sent.append((path.name, range(start, start + len(reply.data))))
        self.close_connection = reply.promised > len(reply.data)
        self._send(reply.status, reply.data, {"Content-Length": reply.promised, **headers})

    def _send(self, status, data, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


def _page(folder):
    """With the other links that Apache's has."""
    names = [html.escape(quote(path.name, "&'")) + "/" * path.is_dir() for path in folder.iterdir()]
    return "".join(f'<a href="{name}">a</a>' for name in ["?C=N;O=D", "/", "../", *names]).encode()


def _bucket_listing(bucket, prefix):
    def entry(path):
        key = html.escape(path.relative_to(bucket).as_posix())
        if path.is_dir():
            return f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
        return f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size></Contents>"

    entries = list(map(entry, (bucket / prefix).glob("*")))
    counts = f"<IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
    return f"<ListBucketResult>{counts}{''.join(entries)}</ListBucketResult>".encode()
