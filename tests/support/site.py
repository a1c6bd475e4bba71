"""A web site on loopback, which also answers as SearXNG does."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.log.append((url.path, time.monotonic(), dict(self.headers)))
        page = self.server.pages.get(url.path, (404, {}, b""))
        status, headers, body = page(parse_qs(url.query)) if callable(page) else page
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in [body] if isinstance(body, bytes) else body:
            self.wfile.write(chunk)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.log = {}, []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def serve(self, path, body, kind="text/plain"):
        self.pages[path] = 200, {"content-type": kind}, body.encode() if isinstance(body, str) else body
        return self.url + path

    def redirect(self, path, target):
        self.pages[path] = 302, {"location": target}, b""
        return self.url + path

    def search_with(self, find):
        """`find` takes a query and gives URLs."""

        def answer(query):
            assert query["format"] == ["json"]
            results = [{"url": url, "title": "", "content": ""} for url in find(query["q"][0])]
            return 200, {"content-type": "application/json"}, json.dumps({"results": results}).encode()

        self.pages["/search"] = answer

    @property
    def paths(self):
        return [path for path, *_ in self.log]

    def handle_error(self, *_):
        """A client that hangs up is no error of the server's."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
