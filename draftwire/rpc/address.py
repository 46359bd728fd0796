"""HOST:PORT, as people type it."""

import ipaddress
import socket
from dataclasses import dataclass

from draftwire.errors import ConfigError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """A bare port means loopback."""
        host, _, port = text.strip().rpartition(":")
        if not (port.isascii() and port.isdigit()) or int(port) > 65535 or "/" in host:
            raise ConfigError(f"'{text}' is not an address of the form HOST:PORT")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def listen(self) -> socket.socket:
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            return socket.create_server((self.host, self.port), family=family, backlog=2048)
        except OSError as error:
            cause = (error.strerror or str(error)).split(" (while")[0]
            raise ConfigError(f"cannot listen on {self}: {cause}") from None
