"""The receiver's HTTP side, on a real socket. test_unattended.py follows a delivery through to its run."""

import contextvars
import json
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
import uvicorn

from layerproof.cli.app import run
from layerproof.core.errors import TransientError
from layerproof.service import webhook
from layerproof.service.definitions import WATCH
from tests.support.webhooks import delivery

SECRET = "s3crét"
SIGNED = {"X-Webhook-Secret": SECRET.encode()}
WATCH_LIST = """
repos: [{repo: acme/one}, {repo: acme/two, revision: release}, {repo: acme/down}]
orgs: [{org: lab, pattern: "*-NVFP4"}]
"""


@pytest.fixture
def started():
    return []


@pytest.fixture
def client(receiver, started, monkeypatch):
    """Of a receiver that has no Prefect server. The repos that it starts a watch run for go into `started`."""

    def start_watch(_client, repo, _update):
        if repo == "acme/down":
            raise TransientError("No answer from the Prefect server at its private address")
        started.append(repo)
        return SimpleNamespace(id="a-run")

    monkeypatch.setattr(webhook, "start_watch", start_watch)
    monkeypatch.setattr(webhook, "retry_while_busy", lambda request: request(None))
    return receiver


@pytest.fixture
def receiver(tmp_path):
    (tmp_path / "watch.yaml").write_text(WATCH_LIST)
    server = uvicorn.Server(uvicorn.Config(webhook.receiver(SECRET, tmp_path / "watch.yaml"), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=contextvars.copy_context().run, args=[server.run, [listener]])
        thread.start()
        with httpx.Client(base_url=url, timeout=180, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize(
    "body",
    [
        delivery("acme/one"),
        delivery("ACME/One"),
        delivery("acme/two", ref="refs/heads/release"),
        delivery("acme/two", ref="refs/tags/release"),
        delivery("lab/Llama-NVFP4"),
    ],
)
def test_a_commit_to_a_watched_branch_starts_a_watch_run(client, started, body):
    answer = client.post("/", json=body, headers=SIGNED)
    assert (answer.status_code, answer.json(), started) == (202, {"watch_run": "a-run"}, [body["repo"]["name"]])


@pytest.mark.parametrize(
    "body",
    [
        delivery("acme/other"),
        delivery("lab/Llama-BF16"),
        delivery("labs/Llama-NVFP4"),
        delivery("acme/one", kind="dataset"),
        delivery("acme/one", ref="refs/pr/4"),
        delivery("acme/one", ref="refs/tags/v1"),
        delivery("acme/two"),
        delivery("acme/one", commit=None),
        {"event": {"action": "create", "scope": "discussion"}, "repo": {"type": "model", "name": "acme/one"}},
    ],
)
def test_everything_else_is_ignored(client, started, body):
    answer = client.post("/", json=body, headers=SIGNED)
    assert (answer.status_code, list(answer.json()), started) == (200, ["ignored"], [])


@pytest.mark.parametrize("given", [None, b"", b"s3cr", SECRET.encode() + b"x", SECRET.encode("latin-1")])
def test_a_wrong_secret_is_refused(client, started, given):
    headers = {} if given is None else {"X-Webhook-Secret": given}
    assert (client.post("/", json=delivery("acme/one"), headers=headers).status_code, started) == (401, [])


def test_the_secret_is_compared_in_constant_time_and_at_one_length(client, monkeypatch):
    lengths = []
    monkeypatch.setattr(webhook.hmac, "compare_digest", lambda *both: lengths.append(set(map(len, both))))
    assert client.post("/", json=delivery("acme/one"), headers={"X-Webhook-Secret": "x"}).status_code == 401
    assert lengths == [{32}]


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b"[" * 50_000, json.dumps(delivery("../one")).encode()], ids=len)
def test_a_malformed_body_is_refused(client, started, body):
    assert (client.post("/", content=body, headers=SIGNED).status_code, started) == (400, [])


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_is_bounded_whether_or_not_it_states_its_length(client, started, chunked):
    def post(length):
        body = json.dumps(delivery("acme/one")).encode().ljust(length)
        return client.post("/", content=iter([body]) if chunked else body, headers=SIGNED).status_code

    assert (post(webhook.MAX_BODY_BYTES + 1), started) == (413, [])
    assert post(webhook.MAX_BODY_BYTES) == 202


def test_a_body_that_never_comes_is_given_up_on(client, monkeypatch):
    monkeypatch.setattr(webhook, "BODY_SECONDS", 0.1)
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=60) as connection:
        connection.sendall(
            f"POST / HTTP/1.1\r\nHost: x\r\nX-Webhook-Secret: {SECRET}\r\nContent-Length: 9\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_failure_on_our_side_is_logged_and_not_told_to_the_sender(client, caplog):
    answer = client.post("/", json=delivery("acme/down"), headers=SIGNED)
    assert answer.status_code == 503
    assert "private address" in caplog.text
    assert "private address" not in answer.text


@pytest.mark.slow
def test_a_delivery_outlasts_a_database_that_is_busy(prefect_server, receiver, monkeypatch):
    """Our servers wait for SQLite's lock. A user's own refuses, here more often than Prefect's client puts up with."""
    prefect_server.create_deployment(prefect_server.create_flow_from_name(WATCH), name=WATCH)
    send, refusals = httpx.Client.send, []

    def refusing(client, request, **options):
        if request.url.path.endswith("/create_flow_run") and len(refusals) < 8:
            refusals.append(request)
            return httpx.Response(503, request=request)
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", refusing)
    first, second = (receiver.post("/", json=delivery("acme/one"), headers=SIGNED) for _ in range(2))

    assert len(refusals) == 8
    assert (first.status_code, second.status_code) == (202, 202)
    assert first.json() == second.json()


def test_an_edited_watch_list_counts_at_once(client, tmp_path):
    (tmp_path / "watch.yaml").write_text("repos: [{repo: acme/new}]")
    statuses = [client.post("/", json=delivery(repo), headers=SIGNED).status_code for repo in ("acme/new", "acme/one")]
    assert statuses == [202, 200]


def test_the_command_does_not_start_without_a_secret(monkeypatch, capsys):
    monkeypatch.setenv("LAYERPROOF_WEBHOOK_SECRET", " ")
    assert run(["webhook"]) == 2
    assert "LAYERPROOF_WEBHOOK_SECRET" in capsys.readouterr().err
