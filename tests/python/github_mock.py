"""Enough of GitHub's REST API to list a repository's issues, with its headers and its billing."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

TOKEN = "mock-token-0001"
LIMIT = 5000


class GitHub(HTTPServer):
    def __init__(self, issues):
        super().__init__(("127.0.0.1", 0), Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.titles = [f"Issue {number}" for number in range(1, issues + 1)]
        self.used = 0
        # The status and the Via header of each call.
        self.calls = []
        self.clock_shift = 0
        self.reset = int(time.time()) + 3600

    def page(self, query):
        size, page = int(query.get("per_page", 30)), int(query.get("page", 1))
        issues = [{"number": n, "title": title} for n, title in enumerate(self.titles, 1)]
        last = -(-len(issues) // size)
        # Like GitHub's, these name the repository by its number.
        base = f"{self.url}/repositories/1/issues?per_page={size}"
        links = f'<{base}&page={page + 1}>; rel="next", <{base}&page={last}>; rel="last"'
        return issues[(page - 1) * size : page * size], {"Link": links} if page < last else {}


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        api, target = self.server, urlsplit(self.path)
        if self.headers["Authorization"] not in (f"token {TOKEN}", f"Bearer {TOKEN}"):
            return self.send_error(401)
        if target.path not in ("/repos/octo/demo/issues", "/repositories/1/issues"):
            return self.send_error(404)
        issues, links = api.page(dict(parse_qsl(target.query)))
        body = json.dumps(issues).encode()
        tag = f'W/"{hashlib.sha256(body).hexdigest()}"'
        status = 304 if self.headers["If-None-Match"] == tag else 200
        api.used += status == 200
        api.calls.append((status, self.headers["Via"]))
        headers = {
            "Date": self.date_time_string(time.time() + api.clock_shift),
            "Cache-Control": "private, max-age=60, s-maxage=60",
            "Vary": "Accept, Authorization, Cookie, X-GitHub-OTP, Accept-Encoding",
            "ETag": tag,
            "X-RateLimit-Limit": LIMIT,
            "X-RateLimit-Remaining": LIMIT - api.used,
            "X-RateLimit-Used": api.used,
            "X-RateLimit-Reset": api.reset,
            "X-RateLimit-Resource": "core",
        }
        if status == 200:
            headers |= {"Content-Type": "application/json", "Content-Length": len(body), **links}
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if status == 200 else b"")


@contextmanager
def serve(issues):
    with GitHub(issues) as api:
        threading.Thread(target=api.serve_forever, args=[0.01]).start()
        try:
            yield api
        finally:
            api.shutdown()
