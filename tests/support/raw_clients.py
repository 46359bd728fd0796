"""Clients that do what no library would: stay silent, or send a request a piece at a time."""

import socket
from contextlib import ExitStack

from draftwire.rpc.address import Address

STRANGER = "127.0.0.2"  # to a server on loopback, another client than 127.0.0.1


class Sockets(ExitStack):
    """Connections to one server, which are closed together."""

    def __init__(self, address):
        super().__init__()
        self._address = Address.parse(address.rpartition("/")[2])

    def connect(self, data=b"", source="127.0.0.1"):
        destination = self._address.host, self._address.port
        connection = self.enter_context(socket.create_connection(destination, 60, (source, 0)))
        connection.sendall(data)
        return connection


def post_headers(length, route="/v1/completions"):
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def status_on(connection):
    return int(connection.recv(65536).split()[1])


def is_closed(connection):
    """Reads and discards what the server has sent."""
    connection.setblocking(False)
    try:
        while connection.recv(65536):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    finally:
        connection.settimeout(60)
    return True
