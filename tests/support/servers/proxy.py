"""A loopback TCP link that fails on command."""

import asyncio
import contextlib
import re
import threading

from tests.support.ports import HOST, free_port

_ADDRESS = re.compile(rf"{re.escape(HOST)}:(\d+)")


class Proxy:
    """Relays to one loopback server, given as its URL or `host:port`. `url` is the same, by way of the proxy.

    `latency_s` is added to each round trip, half in each direction, and may be changed at any time. It delays
    data without limiting throughput. `round_trips` counts how often a client has spoken after its server did.
    """

    def __init__(self, target, *, latency_s=0.0):
        self.lead_to(target)
        self.round_trips = 0
        self.port = free_port()
        self.url = _ADDRESS.sub(f"{HOST}:{self.port}", target)
        self.latency_s = latency_s
        self._listener = None
        self._links = set()
        self._flowing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.heal()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def lead_to(self, target):
        """Send new connections to this server, as an address does after a fail-over. Open ones stay."""
        (target_port,) = _ADDRESS.findall(target)
        self._target_port = int(target_port)

    def cut(self):
        """Drop every connection, and refuse new ones."""
        self._call(self._cut())

    def freeze(self):
        """Pass nothing on and close nothing, like a network that loses every packet."""
        self._call(self._freeze())

    def heal(self):
        """Accept connections again, and deliver what a freeze held back."""
        self._call(self._heal())

    def close(self):
        if not self._loop.is_closed():
            self.cut()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _cut(self):
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    async def _freeze(self):
        self._flowing.clear()

    async def _heal(self):
        self._flowing.set()
        if self._listener is None:
            self._listener = await asyncio.start_server(self._accept, HOST, self.port)

    def _accept(self, reader, writer):
        if self._listener is None:  # Accepted just before a cut.
            writer.transport.abort()
            return
        link = self._loop.create_task(self._link(reader, writer))
        self._links.add(link)
        link.add_done_callback(self._links.discard)
        link.add_done_callback(lambda _: _hang_up(writer, abruptly=link.cancelled()))

    async def _link(self, client_reader, client_writer):
        await self._flowing.wait()
        try:
            server_reader, server_writer = await asyncio.open_connection(HOST, self._target_port)
        except OSError:
            return
        link = asyncio.current_task()
        link.add_done_callback(lambda _: _hang_up(server_writer, abruptly=link.cancelled()))
        client_spoke_last = False

        def heard(from_client):
            nonlocal client_spoke_last
            self.round_trips += from_client and not client_spoke_last
            client_spoke_last = from_client

        await asyncio.gather(
            self._relay(client_reader, server_writer, lambda: heard(True)),
            self._relay(server_reader, client_writer, lambda: heard(False)),
        )

    async def _relay(self, reader, writer, on_data):
        # Bounded, so that a sender into a frozen link blocks in the end, as it would on a real one.
        in_flight = asyncio.Queue(256)

        async def receive():
            data = True
            while data:
                try:
                    data = await reader.read(1 << 16)
                except OSError:
                    data = b""
                if data:
                    on_data()
                await in_flight.put((self._loop.time() + self.latency_s / 2, data))

        async def deliver():
            data = True
            while data:
                due, data = await in_flight.get()
                if (early_s := due - self._loop.time()) > 0:
                    await asyncio.sleep(early_s)
                await self._flowing.wait()
                if not writer.is_closing():
                    with contextlib.suppress(OSError):
                        writer.write(data)
                        await writer.drain()
            writer.close()

        await asyncio.gather(receive(), deliver())


def _hang_up(writer, *, abruptly):
    if abruptly and not writer.is_closing():
        writer.transport.abort()
    writer.close()
