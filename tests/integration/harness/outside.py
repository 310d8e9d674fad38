"""A small internet for the gateway to reach: a second network namespace, with mocks in it.

The tests' own namespace is the host, and its addresses are the host's own. So whatever must count
as another machine listens on the far side of a veth pair. Nothing leads any further.
"""

import concurrent.futures
import contextlib
import ctypes
import os
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

from . import host

HOST_PUBLIC, HOST_PRIVATE = "203.0.113.1", "10.77.0.1"
PUBLIC, OTHER_PUBLIC, PUBLIC_V6 = "203.0.113.10", "203.0.113.11", "2001:db8::10"
PRIVATE = "10.77.0.10"
NAME_SERVER = "127.0.0.53"

A, TXT, AAAA = 1, 16, 28


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Server(socketserver.ThreadingTCPServer):
    """Calls handle(socket) in a thread for each connection, and counts them."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, address, port, handle):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), None)
        self.handle = handle
        self.port = self.server_address[1]
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request, _):
        self.connections += 1
        with contextlib.suppress(OSError):
            self.handle(request)

    def close(self):
        self.shutdown()
        self.server_close()


def greet(name):
    def handle(connection):
        connection.recv(4096)
        connection.sendall(f"{name}\n".encode())

    return handle


def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)


class NameServer:
    """Answers from `records`: a name's addresses, and bytes for its TXT records."""

    def __init__(self):
        self.records = {}
        self.asked = []
        self.stream = Server(NAME_SERVER, 53, self.serve_stream)
        self.datagrams = socketserver.UDPServer((NAME_SERVER, 53), self.serve_datagram)
        threading.Thread(target=self.datagrams.serve_forever, args=(0.05,), daemon=True).start()

    def serve_datagram(self, request, source, _):
        request[1].sendto(self.answer(request[0], 512), source)

    def serve_stream(self, connection):
        while length := connection.recv(2, socket.MSG_WAITALL):
            query = connection.recv(int.from_bytes(length, "big"), socket.MSG_WAITALL)
            reply = self.answer(query, 65535)
            connection.sendall(struct.pack("!H", len(reply)) + reply)

    def answer(self, query, limit):
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1:at + 1 + query[at]].decode())
            at += 1 + query[at]
        name, kind = ".".join(labels).lower(), int.from_bytes(query[at + 1:at + 3], "big")
        self.asked.append(name)

        found = [data for its, data in map(self.encode, self.records.get(name, [])) if its == kind]
        records = b"".join(struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(d)) + d for d in found)
        flags = 0x8180 if name in self.records else 0x8183
        if at + 5 + len(records) > limit:
            flags, found, records = 0x8380, [], b""
        head = query[:2] + struct.pack("!5H", flags, 1, len(found), 0, 0)
        return head + query[12:at + 5] + records

    @staticmethod
    def encode(value):
        if isinstance(value, bytes):
            return TXT, bytes([len(value)]) + value
        if ":" in value:
            return AAAA, socket.inet_pton(socket.AF_INET6, value)
        return A, socket.inet_aton(value)

    def close(self):
        self.stream.close()
        self.datagrams.shutdown()
        self.datagrams.server_close()


class Outside(contextlib.ExitStack):
    """Also gives the host a writable /etc, whose resolver is the mock `dns`."""

    def __enter__(self):
        super().__enter__()
        self.thread = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        self.connect(self.there(self.unshare))

        layer = Path(tempfile.mkdtemp(dir=host.TMP))
        (layer / "upper").mkdir()
        (layer / "work").mkdir()
        options = f"lowerdir=/etc,upperdir={layer}/upper,workdir={layer}/work"
        subprocess.run(["mount", "-t", "overlay", "-o", options, "etc", "/etc"], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", "/etc"], check=True)

        self.dns = self.enter_context(contextlib.closing(NameServer()))
        self.set_resolver(f"nameserver {NAME_SERVER}\n")
        return self

    @staticmethod
    def unshare():
        if ctypes.CDLL(None, use_errno=True).unshare(host.CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "unshare")
        return threading.get_native_id()

    def there(self, function, *args):
        """Calls a function in the other namespace. Threads and sockets that it makes stay there."""
        return self.thread.submit(function, *args).result()

    def connect(self, thread_id):
        ip(f"link add outside type veth peer name inside netns {thread_id}",
           f"address add {HOST_PUBLIC}/24 dev outside",
           f"address add {HOST_PRIVATE}/24 dev outside",
           "address add 2001:db8::1/64 dev outside nodad",
           "link set outside up")
        self.callback(ip, "link delete outside")
        self.there(ip, *(f"address add {a}/24 dev inside" for a in (PUBLIC, OTHER_PUBLIC, PRIVATE)),
                   f"address add {PUBLIC_V6}/64 dev inside nodad",
                   "link set inside up", "link set lo up")

    @staticmethod
    def set_resolver(text):
        """Replaces the file by rename, as network managers do."""
        Path("/etc/resolv.conf.new").write_text(text)
        os.replace("/etc/resolv.conf.new", "/etc/resolv.conf")

    def serve(self, address, handle, port=0, name=None):
        """Starts a Server on one of this module's addresses, or on the host's loopback."""
        if name:
            self.dns.records[name] = [address]
        if address in (PUBLIC, OTHER_PUBLIC, PUBLIC_V6, PRIVATE):
            server = self.there(Server, address, port, handle)
        else:
            server = Server(address, port, handle)
        self.callback(server.close)
        return server


class Proxy:
    """A handler that tunnels CONNECT requests to the (address, port) that `routes` gives."""

    def __init__(self, authorization):
        self.authorization = authorization
        self.routes = {}
        self.asked = []

    def __call__(self, connection):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
            head += byte
        target = head.split()[1].decode()
        self.asked.append(target)
        if f"Proxy-Authorization: {self.authorization}\r\n".encode() not in head:
            connection.sendall(b"HTTP/1.1 407 Who are you\r\n\r\n")
        elif target not in self.routes:
            connection.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        else:
            with socket.create_connection(self.routes[target]) as far:
                connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                threading.Thread(target=self.copy, args=(connection, far), daemon=True).start()
                self.copy(far, connection)

    @staticmethod
    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
