"""Files behind http(s):// and s3:// URLs, read a range at a time through fsspec.

A URL may hold a password, a key or a signature. So a `Url` shows itself without them, and no text
of a library's error is passed on: those quote the URL.
"""

import base64
import errno
import io
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from qem_dask.errors import SourceError, SourceUnreadableError, UsageError
from qem_dask.format.envelope import MAGIC
from qem_dask.util.extras import extra_line

Result = TypeVar("Result")
_READABLE = re.compile(r"(https?|s3)://", re.IGNORECASE)
_PAUSES = (0.1, 0.5, 2.0)  # seconds between attempts
_LONGEST_PAUSE = 120  # seconds for which a busy server may ask us to wait
_CONNECT_SECONDS, _SILENCE_SECONDS = 20, 60
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_NOT_QUOTED = "%/:=&?~+!$,;'@()*[]"  # a signature covers the very characters


class _RefusedError(SourceUnreadableError):
    """Asking again would not help."""


def _links_in(page: str) -> set[str]:
    """Collect the targets of a page's links."""
    from html.parser import HTMLParser  # slow to import, and seldom needed

    links = set()

    class LinkParser(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            if tag == "a" and (link := dict(attrs).get("href")):
                links.add(link)

    LinkParser().feed(page)
    return links


def is_url(given: object) -> bool:
    return isinstance(given, str) and bool(_READABLE.match(given))


def without_secrets(text: str) -> str:
    """Remove the login and the query from a URL.

    The URL may be malformed, so this errs on the side of hiding.
    """
    return re.split("[?#]", re.sub(r"(?<=:)([/\\]+).*@", r"\1", text, count=1, flags=re.DOTALL))[0]


@dataclass(frozen=True, repr=False)
class Url:
    address: str  # scheme, host and path
    login: tuple[str, str] | None = None
    query: str = ""
    was_listed: bool = field(default=False, compare=False)  # by the folder above it

    @classmethod
    def parse(cls, text: str) -> "Url":
        try:
            parts = urlsplit(text, allow_fragments=text[:3].lower() != "s3:")
            # A password with a bare / passes for a port and a path.
            may_hide_login = ":" in parts.netloc and "@" in parts.path + parts.query + parts.fragment
            is_valid = bool(parts.hostname) and parts.port != 0 and not may_hide_login
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError(
                f"{without_secrets(text)} is a malformed URL. Check its host and port. "
                "In a password, write / as %2F, ? as %3F and # as %23. In a path, write @ as %40."
            )
        if parts.scheme == "s3" and parts.query == "versionId=":
            raise UsageError(f"{without_secrets(text)} has an empty versionId. Give one, or leave it out.")
        host = parts.netloc.rpartition("@")[2]
        login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
        return cls(f"{parts.scheme}://{host}{parts.path}", login, parts.query)

    def __str__(self) -> str:
        return f"{self.address}?{self.query}" if self._is_version else self.address

    __repr__ = __str__

    @property
    def name(self) -> str:
        name = posixpath.basename(self.address.rstrip("/"))
        return name if self._is_s3 else unquote(name)

    @property
    def parent(self) -> "Url":
        return replace(self, address=posixpath.dirname(self.address.rstrip("/")) + "/", query="")

    def joinpath(self, *names: str) -> "Url":
        """Return the URL of what lies below this folder. It keeps the login, but no signature or version."""
        below = "/".join(names if self._is_s3 else map(quote, names))
        return replace(self, address=f"{self.address.rstrip('/')}/{below}", query="")

    def with_name(self, name: str) -> "Url":
        return self.parent.joinpath(name)

    def with_ending(self, ending: str) -> "Url":
        return replace(self, address=self.address + ending)

    def exists(self) -> bool:
        """Tell whether the file can be reached.

        Denied access counts as absent: a signature covers one file, and S3 may not say what is missing.
        """
        try:
            self.size()
        except _RefusedError:
            return False
        return True

    def is_folder(self) -> bool:
        """Tell a folder from a .qem. The server is asked only if the address does not tell."""
        if self.address.endswith(("/", ".qem")):
            return self.address.endswith("/")
        try:
            return self.open().read(len(MAGIC)) != MAGIC
        except SourceError:  # listing it says why
            return True

    def size(self) -> int:
        about = self._with_retries(lambda system: system.info(self._target))
        if about["type"] != "file":
            raise SourceError(f"{self} is not a file. Pass a .qem file.")
        if about["size"] is None:
            raise SourceError(f"The server does not say how large {self} is. Download the file instead.")
        return int(about["size"])

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer`. After a short reply, the rest is asked for."""
        done = 0
        while done < len(buffer):
            data = self._with_retries(partial(self._fetch, offset + done, offset + len(buffer)))
            buffer[done : done + len(data)] = data
            done += len(data)

    def open(self) -> "RemoteFile":
        return RemoteFile(self)

    def entries(self) -> Iterator[tuple["Url", bool]]:
        """Yield a folder's entries, each with whether it is a folder.

        Over HTTP they are the links on its page.
        """
        folder = self.joinpath()
        for name in self._with_retries(folder._keys if self._is_s3 else folder._linked_names):
            if re.fullmatch("[^/]+/?", name) and name.rstrip("/") not in (".", ".."):
                yield replace(folder.joinpath(name), was_listed=True), name.endswith("/")

    def _keys(self, system: Any) -> list[str]:
        """List the names in a folder of a bucket. Those of folders end in a slash."""
        names = []
        try:
            entries = system.ls(self._target, detail=True)
        except FileNotFoundError:
            if not self.was_listed:
                raise
            entries = []  # a bucket cannot tell an empty folder from none
        for entry in entries:
            name = f"s3://{entry['name']}".removeprefix(self.address)
            names.append(f"{name}/" if entry["type"] == "directory" else name)
        return names

    def _linked_names(self, system: Any) -> set[str]:
        """List what a folder's page links to, relative to the folder.

        fsspec's own listing leaves out names that begin with "http", and does not decode entities.
        """
        if system.info(self._target).get("mimetype", "text/html") != "text/html":
            return set()
        page = system.cat_file(self._target).decode(errors="replace")
        # A page also links to itself in other orders.
        links = (urljoin(self.address, link) for link in _links_in(page) if not re.search("[?#]", link))
        return {unquote(link).removeprefix(unquote(self.address)) for link in links}

    @property
    def _is_s3(self) -> bool:
        return self.address.startswith("s3:")

    @property
    def _is_version(self) -> bool:
        """Whether the URL names one version of a file in S3. That query is no secret."""
        return self._is_s3 and bool(re.fullmatch("versionId=[^&]+", self.query))

    @property
    def _target(self) -> str:
        query = unquote(self.query) if self._is_s3 else self.query
        whole = f"{self.address}?{query}" if query else self.address
        return whole if self._is_s3 else quote(whole, _NOT_QUOTED)

    def _ask(self, ask: Callable[[Any], Result]) -> Result:
        """Call `ask` with an fsspec file system. fsspec keeps one, with its connections, for any options."""
        import fsspec

        if not self._is_s3:
            return ask(fsspec.filesystem("http", **self._http_options()))
        from botocore.exceptions import NoCredentialsError

        keys = dict(zip(("key", "secret"), self.login or (), strict=False))
        bucket = partial(fsspec.filesystem, "s3", use_listings_cache=False, version_aware=self._is_version)
        with suppress(NoCredentialsError):
            return ask(bucket(**keys))
        return ask(bucket(anon=True))  # a public bucket needs no keys

    def _http_options(self) -> dict[str, Any]:
        from urllib.request import getproxies, proxy_bypass

        from aiohttp import ClientTimeout

        options: dict[str, Any] = {
            "encoded": True,
            # A proxy's own copy would say nothing of what the server holds.
            "headers": {"Accept-Encoding": "identity", "Cache-Control": "no-cache"},
            "timeout": ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
            # trust_env brings the proxies and ~/.netrc, and aiohttp refuses a login from there beside ours.
            "client_kwargs": {"requote_redirect_url": False, "trust_env": not self.login},
        }
        if self.login:
            login = base64.b64encode(":".join(self.login).encode()).decode()
            options["headers"]["Authorization"] = f"Basic {login}"
            parts = urlsplit(self.address)
            options["proxy"] = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
        return options

    def _fetch(self, start: int, stop: int, system: Any) -> bytes:
        data = b""
        if self._is_s3:
            try:
                data = system.cat_file(self._target, start=start, end=stop)
            except OSError as error:
                if error.errno != errno.EINVAL:  # s3fs' number for a range past the end
                    raise
        else:  # cat_file would take in a whole scan from a server that ignores ranges
            with system.open(self._target, size=stop, cache_type="none") as file:
                file.seek(start)
                data = file.read(stop - start)
        if not data and system.info(self._target)["size"] < stop:
            raise EOFError
        if not 0 < len(data) <= stop - start:
            raise ConnectionError
        return data

    def _with_retries(self, ask: Callable[[Any], Result]) -> Result:
        for pause in (*_PAUSES, None):
            try:
                return self._ask(ask)
            except Exception as error:  # each protocol's library has its own
                problem, is_transient = _diagnosis(error)
                asked_for = _retry_after(error)
            if pause is None or not is_transient or asked_for > _LONGEST_PAUSE:
                break
            time.sleep(max(pause, asked_for))
        # Raised out here, so that it does not carry the library's error along.
        raise (SourceUnreadableError if is_transient else _RefusedError)(f"Cannot read {self}: {problem}")


def reported(place: Path | Url) -> Path | str:
    return place if isinstance(place, Path) else str(place)


def _retry_after(error: BaseException) -> float:
    """Return the seconds for which the server asks us to wait, which it gives as a number or a date."""
    from email.utils import parsedate_to_datetime

    headers = getattr(error.__cause__ or error, "headers", None) or {}
    asked = headers.get("Retry-After", "")
    with suppress(ValueError):
        return int(asked) if asked.isdigit() else parsedate_to_datetime(asked).timestamp() - time.time()
    return 0


def _diagnosis(error: BaseException) -> tuple[str, bool]:
    """Return the cause of a library's error with the way out, and whether another attempt may succeed."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause and "botocore" not in type(cause).__module__:
        error = cause  # over HTTP, fsspec calls every failure to get a size "not found"
    status, kind = getattr(error, "status", None), type(error).__name__
    if isinstance(error, EOFError):
        return "it was replaced by a shorter file after it was opened. Open it again.", False
    if isinstance(error, ImportError):
        return f"S3 needs the s3fs package. Install it with: {extra_line('s3')}", False
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return "the server has no such file. Check the URL.", False
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in kind:
        return "access is denied. Check the credentials, and that they have not expired.", False
    if status:
        return (
            f"the server answers with status {status}. Check the URL, or try later.",
            status in _TRANSIENT_STATUSES,
        )
    if isinstance(error, ValueError) and "range requests" in str(error):
        return "the server does not send parts of files. Download the file, or use another server.", False
    if "Certificate" in kind:
        return "the server's certificate is not trusted. SSL_CERT_FILE names other authorities.", False
    return (
        f"the connection fails or breaks off ({kind}). Check the URL and the network, then run again.",
        True,
    )


class RemoteFile(io.BytesIO):
    """The start of a remote file, fetched as far as it is read. It serves to read a header."""

    def __init__(self, url: Url) -> None:
        super().__init__()
        self._url, self.size = url, url.size()

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        stop = self.size if size is None or size < 0 else min(start + size, self.size)
        # Even a server that knows no ranges can send a beginning.
        self._url.read_into(memoryview(beginning := bytearray(stop)), 0)
        self.seek(stop)
        return bytes(beginning[start:])
