"""A web server on loopback that serves what a test gives it."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        site = self.server
        site.asked.append(self.path)
        time.sleep(site.delay)
        page = site.pages.get(self.path, site.pages.get(self.path.partition("?")[0], 404))
        if callable(page):
            with suppress(ConnectionError):
                page(self)
            return
        body = page if isinstance(page, bytes) else b""
        self.send_response({bytes: 200, str: 302}.get(type(page), page))
        if isinstance(page, str):
            self.send_header("Location", page)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_arguments):
        pass


class _Site(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_request):
        """Clients hang up on purpose."""


@contextmanager
def website(pages=(), delay=0, tls=None):
    """`pages` by path: bytes, a status, an address to redirect to, or a function of the request."""
    with _Site(("127.0.0.1", 0), _Handler) as site:
        site.pages, site.delay, site.asked = dict(pages), delay, []
        site.address = f"http://127.0.0.1:{site.server_port}"
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
