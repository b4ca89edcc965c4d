"""uvicorn's settings for HTTPS."""

import socket
import ssl
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from lorakeet.common.config import TlsFiles

TLS_1_2_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"  # By default, some releases of uvicorn offer only those of TLS 1.0.
POLL_SECONDS = 0.1


def https_settings(tls: TlsFiles | None) -> dict[str, Any]:
    """Returns arguments for `uvicorn.Config`. Plain HTTP needs none."""
    if tls is None:
        return {}
    return {
        "http": PromptlyClosingProtocol,
        "ssl_certfile": tls.cert,
        "ssl_keyfile": tls.key,
        "ssl_ca_certs": tls.client_ca,
        "ssl_cert_reqs": ssl.CERT_REQUIRED if tls.client_ca else ssl.CERT_NONE,
        "ssl_ciphers": TLS_1_2_CIPHERS,
    }


class PromptlyClosingProtocol(H11Protocol):
    """A connection that does not hold up the gateway's stop once its reply has been sent.

    asyncio waits 30 s for the peer to answer TLS's closing alert, which a connection in a client's pool never does.
    """

    def shutdown(self) -> None:
        if not self.transport.is_closing():  # A TLS transport that is closed twice forgets its socket.
            super().shutdown()
        self.loop.call_soon(self._stop_reading_once_sent)

    def _stop_reading_once_sent(self) -> None:
        if self not in self.connections:
            return
        if self.transport.is_closing() and not self.transport.get_write_buffer_size():
            with suppress(OSError):  # The peer has just left.
                self.transport.get_extra_info("socket").shutdown(socket.SHUT_RD)
        else:
            self.loop.call_later(POLL_SECONDS, self._stop_reading_once_sent)
