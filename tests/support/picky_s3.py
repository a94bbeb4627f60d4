"""A real S3 server behind a proxy, which notes each request and answers some as others would."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def refusal(status, code, message=""):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


@contextmanager
def picky_s3(port):
    """`answer(request)` may return a status and a body. With None, the real server answers."""
    proxy = SimpleNamespace(requests=[], answer=lambda request: None)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def serve(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers)
            proxy.requests.append(request)
            if own := proxy.answer(request):
                status, content = own[0], own[1].encode()
                headers = [("Content-Length", str(len(content)))]
            else:
                real = http.client.HTTPConnection("127.0.0.1", port)
                real.request(self.command, self.path, body, dict(self.headers))
                with real.getresponse() as answer:
                    status, headers, content = answer.status, answer.getheaders(), answer.read()
                real.close()
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        proxy.url = f"http://127.0.0.1:{server.server_port}"
        yield proxy
        server.shutdown()
