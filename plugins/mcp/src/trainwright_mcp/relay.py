"""Connects a pair of file descriptors to a socket. As a script, it is the MCP server that an agent's program starts.

The script runs without site-packages, so this module imports only the standard library.
"""

import contextlib
import os
import socket
import sys
import threading

_CHUNK_BYTES = 65_536


def relay(input_descriptor: int, output_descriptor: int, connection: socket.socket) -> None:
    """Copy the input to the connection and the connection to the output, until the connection's other end closes."""

    def send() -> None:
        with contextlib.suppress(OSError):
            while chunk := os.read(input_descriptor, _CHUNK_BYTES):
                connection.sendall(chunk)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    with connection, contextlib.suppress(OSError), open(output_descriptor, "wb") as output:
        while chunk := connection.recv(_CHUNK_BYTES):
            output.write(chunk)
            output.flush()


def main() -> None:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(sys.argv[1])
    relay(sys.stdin.fileno(), sys.stdout.fileno(), connection)


if __name__ == "__main__":
    main()
