"""A TCP proxy on loopback that can cut its connections, or delay them."""

import contextlib
import queue
import random
import socket
import threading
import time


class Proxy:
    """With `cut_chance`, each piece of data may end its connection instead of passing."""

    def __init__(self, target, cut_chance=0.0, delay=0.0):
        host, _, port = target.rpartition(":")
        self.cut_chance, self.cuts = cut_chance, 0
        self._target, self._delay = (host, int(port)), delay
        self._random = random.Random(0)
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        _start(self._accept)

    def cut(self):
        while self._sockets:
            _close(self._sockets.pop())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    _close(near)
                    continue
                for end in (near, far):  # before a thread can have closed it
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(end)
                for source, sink in ((near, far), (far, near)):
                    in_transit = queue.SimpleQueue()
                    _start(self._read, source, in_transit)
                    _start(self._write, source, sink, in_transit)

    def _read(self, source, in_transit):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if self._random.random() < self.cut_chance:
                    self.cuts += 1
                    break
                in_transit.put((time.monotonic() + self._delay, data))
        in_transit.put(None)

    def _write(self, source, sink, in_transit):
        with contextlib.suppress(OSError):
            for due, data in iter(in_transit.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
        _close(source)
        _close(sink)


class Ambush(Proxy):
    """Once `condition` holds, it calls `strike` before the client can hear from the server."""

    condition = strike = None

    def _write(self, source, sink, in_transit):
        is_to_client = False
        with contextlib.suppress(OSError):  # The connection may have been cut already.
            is_to_client = source.getpeername() == self._target

        class Watched:
            @staticmethod
            def get():
                item = in_transit.get()
                if is_to_client and self.strike and self.condition():
                    strike, self.strike = self.strike, None
                    strike()
                return item

        super()._write(source, sink, Watched)


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _close(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
