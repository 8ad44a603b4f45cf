"""One `layerproof up`, with its real server and workers, through every trigger and then every fault.

Servers and runs are slow to start, so the tests share one, and the triggers are all fired before any is waited for.
"""

import contextlib
import re
import shutil
import signal
import sqlite3
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import psutil
import pytest
import yaml
from filelock import Timeout

from layerproof.device.inventory import Device
from layerproof.device.lease import gpu_lock
from tests.support.checkpoints import CHECKPOINTS
from tests.support.fake_hub import FakeHub, files_in
from tests.support.site import Site, ended, is_alive, read_until
from tests.support.waiting import patiently_until
from tests.support.webhooks import delivery

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

HEALTHY = CHECKPOINTS / "llama-ct"
NEVER_SOON = "0 0 29 2 *"
FLAGS = ("--watch", "watch.yaml", "--gpu-runs", 4)
# On a busy machine, a late heartbeat or a server restart could outlast a short limit, and crash a live run.
UP_FLAGS = (*FLAGS, "--crash-after", 1800)

TRAINER = """
from prefect.events import emit_event

for payload in (dict(model={model!r}, settings=dict(stages="structure,projections")), dict(repo="the wrong key")):
    emit_event("layerproof.checkpoint.ready", resource={{"prefect.resource.id": "trainer"}}, payload=payload)
"""

# Loading it never returns. It stands for a kernel that hangs on its GPU, and holds a GPU's lock as a run does.
HANGING_KERNEL = """
import os, pathlib, time
from layerproof.device.inventory import Device
from layerproof.device.lease import gpu_lock

run = os.environ["PREFECT__FLOW_RUN_ID"]
with gpu_lock(Device("cuda:0", "", uuid=run)):
    pathlib.Path(__file__).with_name(run).write_text(str(os.getpid()))
    time.sleep(3600)
"""


def drop(folder):
    """As a trainer does: under another name, and then renamed."""
    shutil.copytree(HEALTHY, folder.with_suffix(".tmp")).rename(folder)
    return folder


def write_watch_list(site, nightly):
    watch_list = {
        "settle_seconds": 1,
        "repos": [{"repo": "acme/polled", "profile": "quick"}, {"repo": "acme/absent"}],
        "orgs": [{"org": "lab", "pattern": "*-NVFP4", "profile": "quick"}],
        "folders": [
            {"folder": "drop", "profile": "quick", "source": str(CHECKPOINTS / "llama-bf16"), "targets": ["vllm:h100"]}
        ],
        "nightly": nightly,
    }
    (site.folder / "watch.yaml").write_text(yaml.safe_dump(watch_list))


def pause_the_nightly_kernel_check(site):
    """At its hour it would hang in our kernel, and hold the deployment's only slot."""
    deployment = site.deployment("check-kernels")
    [nightly] = deployment["schedules"]
    address = f"/deployments/{deployment['id']}/schedules/{nightly['id']}"
    site.api.patch(address, json={"active": False}).raise_for_status()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("site"), FakeHub()
    site = Site(folder, HF_ENDPOINT=hub.url, HF_HOME=folder / "hub", HF_TOKEN="", HF_HUB_OFFLINE=0)
    site.environment |= {"LAYERPROOF_CONFIG": "worker.yaml", "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5"}
    with contextlib.closing(hub), contextlib.closing(site):
        site.hub = hub
        hub.fail("/api/models?", status=403, times=float("inf"))  # so only a webhook can bring the repos of `lab`
        (folder / "drop").mkdir()
        (folder / "hang.py").write_text(HANGING_KERNEL)
        (folder / "worker.yaml").write_text(
            yaml.safe_dump({"device": "cpu", "kernels": {"mla": str(folder / "hang.py")}})
        )
        write_watch_list(site, [{"model": "acme/retired", "cron": NEVER_SOON}])
        site.run("layerproof", "validate", drop(folder / "embedded"), "--stages", "structure", PREFECT_API_URL="")
        site.up = site.start("layerproof", "up", "--port", site.port, *UP_FLAGS, PREFECT_API_URL="")
        site.greeting = read_until(site.up, "Ctrl-C")
        pause_the_nightly_kernel_check(site)
        yield site


@pytest.fixture(scope="module")
def triggered(site):
    """Fires every trigger."""
    receiver = site.start("layerproof", "webhook", "--port", 0, LAYERPROOF_WEBHOOK_SECRET="shh")

    write_watch_list(site, [{"model": str(drop(site.folder / "nightly")), "profile": "quick", "cron": NEVER_SOON}])
    drop(site.folder / "drop/step-100")
    polled = site.hub.push("acme/polled", HEALTHY)
    hooked = site.hub.push("lab/hooked-NVFP4", HEALTHY)
    schedules = f"/deployments/{site.deployment('validate-checkpoint')['id']}/schedules"
    site.api.post(schedules, json=[{"schedule": {"cron": NEVER_SOON}, "slug": "made-in-the-ui"}]).raise_for_status()
    deploying = site.start("layerproof", "deploy", *UP_FLAGS)  # a second time, and it makes the watcher look

    address = re.search(r"http://\S+", read_until(receiver, "Receiving"))[0]
    body, signed = delivery("lab/hooked-NVFP4", hooked), {"X-Webhook-Secret": "shh"}
    answers = [httpx.post(address, json=body, headers=signed, timeout=120, trust_env=False) for _ in range(2)]
    receiver.send_signal(signal.SIGINT)
    ended(receiver)

    (site.folder / "trainer.py").write_text(TRAINER.format(model=str(drop(site.folder / "announced"))))
    site.run("trainer")

    ended(deploying)

    # How long deploying takes cannot be foreseen, so only now is the nightly schedule moved to the next minute or so.
    [listed] = [schedule for schedule in site.get(schedules) if schedule["slug"].startswith("listed-")]
    assert listed["schedule"]["cron"] == NEVER_SOON
    tick = datetime.now(UTC) + timedelta(seconds=100)
    site.api.patch(f"{schedules}/{listed['id']}", json={"schedule": {"cron": f"{tick:%M %H} * * *"}}).raise_for_status()
    return SimpleNamespace(polled=polled, hooked=hooked, address=address, answers=answers)


def hanging(site, run):
    """The processes of a run, once its kernel hangs."""
    note = site.folder / run

    def pid():
        assert site.state(run)["type"] in ("SCHEDULED", "PENDING", "RUNNING"), site.state(run)
        return note.exists() and note.read_text()

    device = psutil.Process(int(patiently_until(pid)))
    hung = SimpleNamespace(run=run, device=device, flow=device.parent())
    assert not gpu_is_free(hung)
    return hung


def launch_hanging(site):
    return site.launch("validate-checkpoint", model=str(HEALTHY), settings={"stages": ["mla"]})


def gpu_is_free(hung):
    with contextlib.suppress(Timeout), gpu_lock(Device("cuda:0", "", uuid=hung.run)).acquire(blocking=False):
        return not is_alive(hung.device) and not is_alive(hung.flow)
    return False


def supervised(site, word):
    [process] = [child for child in psutil.Process(site.up.pid).children() if word in child.cmdline()]
    return process


def listened_on(process):
    try:
        return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    except psutil.NoSuchProcess:  # it has ended since it was listed
        return []


def test_up_serves_the_ui_on_loopback_and_shows_earlier_embedded_runs(site):
    assert f"Prefect UI: {site.url}\n" in site.greeting
    assert "<html" in httpx.get(site.url, trust_env=False, follow_redirects=True).text
    listening = [address for process in site.processes() for address in listened_on(process)]
    assert ("127.0.0.1", site.port) in listening
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert [run["state_name"] for run in site.validations(site.folder / "embedded")] == ["Completed"]


def test_a_second_up_on_the_same_home_is_refused(site):
    assert "Another `layerproof up` uses" in site.run("layerproof", "up", "--port", 0, code=2)


def test_deploying_twice_makes_one_of_everything(site, triggered):
    deployments = {each["name"]: each for each in site.post("/deployments/filter")}
    assert {name: (each["work_pool_name"], len(each["schedules"])) for name, each in deployments.items()} == {
        "validate-checkpoint": ("layerproof-gpu", 2),
        "check-kernels": ("layerproof-gpu", 1),
        "watch-checkpoints": ("layerproof-watch", 1),
    }
    assert {pool["name"]: pool["concurrency_limit"] for pool in site.post("/work_pools/filter")} == {
        "layerproof-gpu": 4,
        "layerproof-watch": 4,
    }
    slugs = sorted(schedule["slug"] for schedule in deployments["validate-checkpoint"]["schedules"])
    assert re.fullmatch(r"listed-nightly-\w+ made-in-the-ui", " ".join(slugs))
    assert len(site.post("/automations/filter")) == 4
    assert "max_new_tokens" in str(deployments["validate-checkpoint"]["parameter_openapi_schema"])


def test_a_checkpoint_dropped_in_a_watched_folder(site, triggered):
    run = site.require_one_pass(site.folder / "drop/step-100")
    assert run["parameters"]["settings"]["source"] == str(CHECKPOINTS / "llama-bf16")
    assert run["parameters"]["settings"]["targets"] == [{"engine": "vllm", "gpu": "h100"}]


def test_a_new_revision_on_the_hub(site, triggered):
    run = site.require_one_pass("acme/polled")
    assert (run["name"], run["parameters"]["model"]) == (
        f"acme/polled@{triggered.polled[:7]}",
        f"acme/polled@{triggered.polled}",
    )


def test_a_webhook_delivered_twice(site, triggered):
    assert triggered.address.startswith("http://127.0.0.1:")
    assert [answer.status_code for answer in triggered.answers] == [202, 202]
    assert triggered.answers[0].json() == triggered.answers[1].json()
    assert site.require_one_pass("lab/hooked-NVFP4")["parameters"]["model"] == f"lab/hooked-NVFP4@{triggered.hooked}"


def test_an_event(site, triggered):
    site.require_one_pass(site.folder / "announced")


def test_an_event_with_no_model_makes_a_run_that_says_so(site, triggered):
    [run] = patiently_until(lambda: site.validations(""))
    state = site.final_state(run["id"])
    assert state["name"] == "Misuse"
    assert "model" in state["message"]


def test_no_later_look_repeats_a_run_even_if_the_watchers_state_is_lost(site, triggered):
    models = (site.folder / "drop/step-100", "acme/polled")
    for model in models:
        site.require_one_pass(model)
    site.hub.push("acme/polled", files_in(HEALTHY) | {"README.md": b"Now with a model card."})
    for file in (site.folder / "home/watch").glob("state.[jb]*"):
        file.unlink()
    state = site.watch_once()
    assert (state["name"], state["message"].partition(" is not")[0]) == (
        "Incomplete",
        "2 failed, 2 unchanged. acme/absent@main: acme/absent@main",
    )
    assert [len(site.validations(model)) for model in models] == [1, 1]


def test_trigger_gives_one_run_for_one_checkpoint_and_exits_with_its_verdict(site, triggered):
    site.require_one_pass("acme/polled")
    damaged = drop(site.folder / "damaged")
    (damaged / "model.safetensors").write_bytes((HEALTHY / "model.safetensors").read_bytes()[:-100])
    command = ("layerproof", "trigger", "damaged", "--stages", "structure")
    twins = [site.start(*command, "--wait") for _ in range(2)]
    watched = site.start("layerproof", "trigger", "acme/polled", "--config", "quick", "--wait")
    outputs = [ended(twin, code=1) for twin in twins]
    assert sorted(output.startswith("Started") for output in outputs) == [False, True]
    assert all("FAIL  " in output and f"{site.url}/runs/flow-run/" in output for output in outputs)
    assert "PASS  acme/polled@" in ended(watched)
    [failed] = site.validations(damaged)
    log = str(site.post("/logs/filter", logs={"flow_run_id": {"any_": [failed["id"]]}}))
    assert ("truncated-file" in log, "Traceback" in log) == (True, False)
    assert (len(site.validations(damaged)), len(site.validations("acme/polled"))) == (1, 1)


def test_a_cron_tick(site, triggered):
    assert site.require_one_pass(site.folder / "nightly")["auto_scheduled"]


@pytest.fixture
def short_crash_after(site):
    site.run("layerproof", "deploy", *FLAGS, "--crash-after", 45)
    yield
    site.run("layerproof", "deploy", *UP_FLAGS)


def test_a_run_whose_host_goes_silent_is_crashed_and_its_slot_freed(site, short_crash_after):
    frozen = hanging(site, site.launch("check-kernels", settings={"stages": ["mla"]}))
    frozen.flow.suspend()
    state = site.final_state(frozen.run)
    assert (state["type"], state["message"][:23]) == ("CRASHED", "Its heartbeats stopped.")
    assert site.deployment("check-kernels")["global_concurrency_limit"]["active_slots"] == 0
    frozen.flow.kill()
    patiently_until(lambda: gpu_is_free(frozen))


@pytest.fixture(scope="module")
def three_hanging(site):
    runs = [launch_hanging(site) for _ in range(3)]
    return [hanging(site, run) for run in runs]


def test_cancelling_a_run_stops_its_gpu_process(site, three_hanging):
    cancelled, other, _ = three_hanging
    site.post(f"/flow_runs/{cancelled.run}/set_state", state={"type": "CANCELLING"})
    assert site.final_state(cancelled.run)["type"] == "CANCELLED"
    patiently_until(lambda: gpu_is_free(cancelled))
    assert is_alive(other.device)


def test_a_server_restart_leaks_no_slot_and_ends_no_run(site, three_hanging):
    limit = site.deployment("check-kernels")["global_concurrency_limit"]
    lease = site.post("/v2/concurrency_limits/increment-with-lease", names=[limit["name"]], slots=1)["lease_id"]
    server = supervised(site, "layerproof.service.local_server")
    server.kill()
    patiently_until(lambda: not is_alive(server) and site.get("/health"))

    assert site.get(f"/v2/concurrency_limits/{limit['id']}")["active_slots"] == 1
    site.post("/v2/concurrency_limits/decrement-with-lease", lease_id=lease)
    assert site.get(f"/v2/concurrency_limits/{limit['id']}")["active_slots"] == 0
    assert all(is_alive(hung.device) for hung in three_hanging[1:])


def test_cancelling_works_even_if_the_worker_does_not_hear_of_it(site, three_hanging):
    """A server restart can leave a worker deaf for good. Suspending it makes sure."""
    hung, worker = three_hanging[1], supervised(site, "layerproof-gpu")
    worker.suspend()
    try:
        site.post(f"/flow_runs/{hung.run}/set_state", state={"type": "CANCELLING"})
        assert site.final_state(hung.run)["type"] == "CANCELLED"
        patiently_until(lambda: gpu_is_free(hung))
    finally:
        worker.resume()


def test_a_killed_workers_run_is_crashed_and_frees_its_gpu(site, three_hanging):
    hung = three_hanging[2]
    assert site.state(hung.run)["type"] == "RUNNING"
    supervised(site, "layerproof-gpu").kill()
    state = site.final_state(hung.run)
    assert state["type"] == "CRASHED"
    assert re.fullmatch("Its worker, .*, has died.", state["message"])
    patiently_until(lambda: gpu_is_free(hung))
    patiently_until(lambda: site.post("/work_pools/layerproof-gpu/concurrency_status")["active_slots"] == 0)


def test_ctrl_c_leaves_no_process_behind(site):
    hung = hanging(site, launch_hanging(site))
    site.up.send_signal(signal.SIGINT)
    ended(site.up)
    assert gpu_is_free(hung)
    assert [process.cmdline() for process in site.processes()] == []
    with contextlib.closing(sqlite3.connect(site.folder / "home/prefect/prefect.db")) as database:
        assert database.execute("select state_name from flow_run where id = ?", [hung.run]).fetchall() == [("Crashed",)]
