"""A running installation as its users meet it: through the commands, and through the server's API."""

import contextlib
import os
import subprocess
import sys
import time
import uuid

import httpx
import psutil

from tests.support.ports import free_port
from tests.support.waiting import PATIENCE, patiently_until

FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children_running(word):
    """The descendants of this process with that word in their commands. Others may be ending."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in child.cmdline():
                found.append(child)
    return found


class Site:
    def __init__(self, folder, **variables):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api = httpx.Client(base_url=f"{self.url}/api", timeout=120, trust_env=False)
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "LAYERPROOF_"))},
            "LAYERPROOF_HOME": str(folder / "home"),
            "PREFECT_HOME": str(folder / "prefect-client"),
            "PREFECT_API_URL": f"{self.url}/api",
            "SITE_OF_THIS_TEST": str(uuid.uuid4()),
            "OMP_NUM_THREADS": "1",
            **{name: str(value) for name, value in variables.items()},
        }

    def start(self, *command, output=subprocess.PIPE, **variables):
        command = [sys.executable, "-m", *map(str, command)]
        pipes = {"stdout": output, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=self.environment | variables, cwd=self.folder, **pipes)

    def run(self, *command, code=0, **variables):
        return ended(self.start(*command, **variables), code)

    def serve(self, *command, **variables):
        """Runs until the site is closed."""
        with (self.folder / "services.log").open("a") as log:
            self.start(*command, output=log, **variables)

    def processes(self):
        """Every process that the site started, and that those did, even once its parent is gone."""
        mark = self.environment["SITE_OF_THIS_TEST"]
        listed = psutil.process_iter(["environ"])
        return [p for p in listed if (p.info["environ"] or {}).get("SITE_OF_THIS_TEST") == mark and is_alive(p)]

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.api.close()

    def get(self, path):
        return self.api.get(path).raise_for_status().json()

    def post(self, path, **body):
        response = self.api.post(path, json=body).raise_for_status()
        return response.json() if response.content else None

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}/{name}")

    def launch(self, name, **parameters):
        return self.post(f"/deployments/{self.deployment(name)['id']}/create_flow_run", parameters=parameters)["id"]

    def state(self, run):
        return self.get(f"/flow_runs/{run}")["state"]

    def final_state(self, run):
        return patiently_until(lambda: (state := self.state(run))["type"] in FINAL and state)

    def watch_once(self):
        return self.final_state(self.launch("watch-checkpoints"))

    def validations(self, model):
        """Those that are due or past, of any revision, oldest first."""
        due = {"expected_start_time": {"before_": time.time() + 1}}
        runs = self.post("/flow_runs/filter", flow_runs=due, sort="EXPECTED_START_TIME_ASC")
        return [run for run in runs if str(run["parameters"].get("model")).partition("@")[0] == str(model)]

    def require_one_pass(self, model, layers=2):
        """Exactly one run, which passes, with every layer's task recorded."""
        run = patiently_until(lambda: self.validations(model))[0]
        state = self.final_state(run["id"])
        assert (state["name"], state["message"][:4]) == ("Completed", "PASS"), state["message"]
        wanted = {"verdict", *(f"layer {number}" for number in range(layers))}
        query = {"flow_runs": {"id": {"any_": [run["id"]]}}, "task_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}
        patiently_until(lambda: wanted <= {task["name"] for task in self.post("/task_runs/filter", **query)})
        [only] = self.validations(model)
        return only


def ended(process, code=0):
    """The output of a command that must end with `code`."""
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == code, output
    return output


def read_until(process, text):
    output = ""
    while text not in output:
        line = process.stdout.readline()
        assert line, f"it ended without saying '{text}':\n{output}"
        output += line
    return output
