"""Who sent a request. It is told from what the connection proves, and never from what a header claims."""

import hashlib
import ipaddress
import secrets
import ssl
from urllib.parse import unquote

from draftwire.rpc.security import presented_key
from draftwire.rpc.serving import Context


def client_name(key: str | None, certificate: bytes | None, host: str) -> str:
    """The same over HTTP and gRPC. `key` has been checked, and `certificate` is in DER form."""
    if key:
        return f"key:{hashlib.sha256(key.encode()).hexdigest()}"
    if certificate:
        return f"certificate:{hashlib.sha256(certificate).hexdigest()}"
    return f"address:{canonical_host(host)}"


def canonical_host(host: str) -> str:
    """A client of localhost gets either kind of loopback, and an IPv6 listener sees IPv4 clients as mapped."""
    address = ipaddress.ip_address(host.partition("%")[0])
    if isinstance(address, ipaddress.IPv4Address):
        return str(address)
    return "127.0.0.1" if address.is_loopback else str(address.ipv4_mapped or address)


def grpc_client_name(context: Context, api_keys: list[str]) -> str:
    authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
    certificate = None
    for pem in context.auth_context().get("x509_pem_cert", ()):
        certificate = ssl.PEM_cert_to_DER_cert(pem.decode())
    # A peer is written as ipv4:127.0.0.1:4321 or ipv6:%5B::1%5D:4321.
    host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
    if not host:  # the call has expired already
        return f"unknown:{secrets.token_hex(16)}"
    return client_name(presented_key(authorization, api_keys), certificate, host)
