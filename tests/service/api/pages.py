"""For the tests of the dashboard."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


def wait_for_words(page, selector, words):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # which makes it poll at once
    page.locator(selector).filter(has_text=words).first.wait_for(state="attached")


@contextmanager
def answering(page, handler, path="dashboard/news"):
    page.route(f"**/{path}*", handler)
    try:
        yield
    finally:
        page.unroute(f"**/{path}*")


@contextmanager
def proxy(upstream):
    """Serves `upstream`, which may be changed, under /robot/ and nowhere else.

    It lists the `challenges` to the page's polls. The browser's own requests, such as for the icon, come at any time.
    """

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith("/robot/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            address = host.upstream + self.path.removeprefix("/robot")
            reply = client.request(self.command, address, content=body, headers=dict(self.headers))
            if "/dashboard/news" in self.path:
                host.challenges.extend(reply.headers.get_list("www-authenticate"))
            self.send_response_only(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):  # the page has given up
                self.wfile.write(reply.content)

        do_GET = do_POST = forward

        def log_message(self, *_):
            pass

    with httpx.Client(trust_env=False, timeout=60) as client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.upstream, host.challenges, host.url = upstream, [], f"http://127.0.0.1:{host.server_port}/robot/"
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        try:
            yield host
        finally:
            host.shutdown()
