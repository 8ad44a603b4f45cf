"""A server on loopback whose answers a test writes, for what the real vLLM cannot be made to do, and for SGLang.

with StandIn({"/v1/models": recorded("vllm-models"), "/tokenize": lambda body: (200, {...})}) as server:
    ... server.url, server.requests
"""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

REPLIES = Path(__file__).parents[1] / "vllm-on-cpu/replies"


def recorded(name):
    """The status and body with which a real server answered."""
    exchange = json.loads((REPLIES / f"{name}.json").read_text())
    return exchange["status"], exchange["response"]


class StandIn(ThreadingHTTPServer):
    """An answer is (status, body) or (status, body, headers), or a function of the request's body that gives one."""

    def __init__(self, answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.requests = answers, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append((self.path, self.headers.get("Authorization"), body))
        answer = self.server.answers.get(self.path, (404, {"detail": "Not Found"}))
        status, reply, *headers = answer(body) if callable(answer) else answer
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        with suppress(ConnectionError):  # the client has given up
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **dict(*headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass
