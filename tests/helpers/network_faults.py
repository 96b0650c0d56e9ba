"""Network faults for the tests' own loopback connections."""

import contextlib
import ctypes
import socket
import socketserver
import struct
import threading

_SO_ATTACH_FILTER = 26
# The classic BPF instruction `ret #0`, which accepts no packet.
_DROP_INSTRUCTION = struct.pack("HBBI", 0x06, 0, 0, 0)


def drop_incoming_packets(file_descriptor):
    """Make the socket's peer appear to have vanished without a TCP reset. Linux only."""
    instruction = ctypes.create_string_buffer(_DROP_INSTRUCTION)
    with socket.fromfd(file_descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(instruction)))


@contextlib.contextmanager
def run_truncating_proxy(port, max_response_bytes):
    """Forward to the loopback `port`, and close each connection after `max_response_bytes`. Yield the base URL."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                threading.Thread(target=_copy_bytes, args=(self.request, upstream, 2**30), daemon=True).start()
                _copy_bytes(upstream, self.request, max_response_bytes)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _copy_bytes(source, destination, max_bytes):
    with contextlib.suppress(OSError):
        while max_bytes and (chunk := source.recv(min(max_bytes, 2**16))):
            destination.sendall(chunk)
            max_bytes -= len(chunk)
        destination.shutdown(socket.SHUT_WR)
