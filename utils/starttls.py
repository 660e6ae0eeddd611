"""The plaintext exchanges that upgrade a connection to TLS."""

import re
import socket
import struct
import time
from collections.abc import Callable
from html import escape
from typing import Literal

StartTlsProtocol = Literal["smtp", "imap", "pop3", "ftp", "postgres", "ldap", "xmpp"]

DEFAULT_PORTS = {"smtp": 25, "imap": 143, "pop3": 110, "ftp": 21, "postgres": 5432, "ldap": 389, "xmpp": 5222}
MAX_REPLY_BYTES = 16_384

_LINE = rb"\A[^\n]*\n"
# The last line of an SMTP or FTP reply has no hyphen after its code. Other text is a complete reply.
_NUMERIC_REPLY = rb"(?m)^\d{3}(?: [^\n]*|\r?)\n|\A\D[^\n]*\n"
_POSTGRES_SSL_REQUEST = struct.pack("!II", 8, 80877103)
# RFC 4511, section 4.14: message 1 is an ExtendedRequest with the OID of StartTLS.
_LDAP_REQUEST = b"\x30\x1d\x02\x01\x01\x77\x18\x80\x161.3.6.1.4.1.1466.20037"
# An ExtendedResponse whose resultCode is 0. A BER length has a short or a long form.
_LDAP_SUCCESS = rb"(?s)\A\x30.{1,5}\x02\x01\x01\x78.{1,5}\x0a\x01\x00"


class StartTlsError(OSError):
    """The server refused the upgrade, or speaks another protocol."""

    def __init__(self, reply: bytes) -> None:
        super().__init__("STARTTLS failed")
        self.reply = "".join(char if char.isprintable() else " " for char in reply.decode(errors="replace"))


class _Exchange:
    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection, self._deadline = connection, deadline

    def send_request(self, request: bytes, end: bytes | Callable[[bytes], bool], success: bytes) -> None:
        """Send `request`, read until the reply satisfies `end`, and require that it matches `success`."""
        is_complete = end if callable(end) else re.compile(end).search
        self._update_timeout()
        self._connection.sendall(request)
        reply = b""
        while not is_complete(reply):
            self._update_timeout()
            if len(reply) > MAX_REPLY_BYTES or not (chunk := self._connection.recv(4096)):
                raise StartTlsError(reply)
            reply += chunk
        if not re.search(success, reply):
            raise StartTlsError(reply)

    def _update_timeout(self) -> None:
        if (remaining_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(remaining_s)


def negotiate_starttls(
    connection: socket.socket, protocol: StartTlsProtocol, server_name: str, deadline: float
) -> None:
    """Prepare `connection` for a TLS handshake by the monotonic `deadline`, or raise `OSError`."""
    send_request = _Exchange(connection, deadline).send_request
    match protocol:
        case "smtp":
            address = connection.getsockname()[0]
            literal = f"IPv6:{address}" if ":" in address else address
            send_request(b"", _NUMERIC_REPLY, rb"\A220")
            send_request(f"EHLO [{literal}]\r\n".encode(), _NUMERIC_REPLY, rb"\A250")
            send_request(b"STARTTLS\r\n", _NUMERIC_REPLY, rb"\A220")
        case "imap":
            send_request(b"", _LINE, rb"(?i)\A\* OK")
            send_request(b"a STARTTLS\r\n", rb"(?m)^[^*\n][^\n]*\n", rb"(?im)^a OK")
        case "pop3":
            send_request(b"", _LINE, rb"\A\+OK")
            send_request(b"STLS\r\n", _LINE, rb"\A\+OK")
        case "ftp":
            send_request(b"", _NUMERIC_REPLY, rb"\A220")
            send_request(b"AUTH TLS\r\n", _NUMERIC_REPLY, rb"\A234")
        case "postgres":
            send_request(_POSTGRES_SSL_REQUEST, rb"(?s).", rb"\AS\Z")
        case "ldap":
            send_request(_LDAP_REQUEST, _is_complete_ber_element, _LDAP_SUCCESS)
        case "xmpp":
            header = (
                f"<stream:stream to='{escape(server_name)}' version='1.0' xmlns='jabber:client' "
                "xmlns:stream='http://etherx.jabber.org/streams'>"
            )
            send_request(header.encode(), rb"</stream:(?:features|error)>|features/>", rb"<starttls")
            request = b"<starttls xmlns='urn:ietf:params:xml:ns:xmpp-tls'/>"
            send_request(request, rb"/>|</[^>]*>", rb"<proceed")


def _is_complete_ber_element(data: bytes) -> bool:
    if len(data) < 2:
        return False
    if data[1] < 0x80:
        return len(data) >= 2 + data[1]
    header_length = 2 + (data[1] & 0x7F)
    return len(data) >= header_length + int.from_bytes(data[2:header_length])
