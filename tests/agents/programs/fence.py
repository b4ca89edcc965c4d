"""Lets a process's Python sockets reach one address, and no other."""

import os
import sys
from urllib.parse import urlsplit

REFUSAL = "the fence refused"
SENDING_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
LOOKUP_EVENTS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def allow_only(url):
    allowed = urlsplit(url)

    def check(event, arguments):
        if event in SENDING_EVENTS:
            address = arguments[1]  # It is None for a socket that is already connected.
            if address not in (None, (allowed.hostname, allowed.port)):
                refuse(address)
        elif event in LOOKUP_EVENTS:
            host = arguments[0]
            if host not in (allowed.hostname, allowed.hostname.encode()):
                refuse(host)

    sys.addaudithook(check)


def refuse(target):
    # Libraries hide their telemetry's failures, and send it even as they exit, so the test reads this line.
    os.write(2, f"{REFUSAL} {target}\n".encode())
    raise PermissionError(f"{REFUSAL} {target}")
