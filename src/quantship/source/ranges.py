"""A file on the Hub, read in pieces."""

import io
from typing import Any

from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from quantship.errors import ServiceError

_MOST_SKIPPED_BYTES = 1 << 24


class NoRangesError(Exception):
    """The server sends whole files only, and the piece lies far inside."""


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size_bytes: int) -> None:
        self.url, self.size_bytes, self.position = url, size_bytes, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size_bytes)[whence])
        return self.position

    def readall(self) -> bytes:
        return self._take(self.size_bytes)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        start, end = self.position, min(self.position + count, self.size_bytes)
        if start >= end:
            return b""
        headers, data = build_hf_headers(headers={"Range": f"bytes={start}-{end - 1}"}), bytearray()
        with http_stream_backoff("GET", self.url, headers=headers, timeout=60, max_retries=2) as response:
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            skipped = 0 if response.status_code == 206 else start
            if skipped > _MOST_SKIPPED_BYTES:
                raise NoRangesError
            for block in response.iter_bytes():
                data += block
                if len(data) >= skipped + end - start:
                    self.position = end
                    return bytes(data[skipped : skipped + end - start])
        raise ServiceError(f"The Hub sent less of {self.url.rpartition('/')[2]} than it lists.", "Run again later.")
