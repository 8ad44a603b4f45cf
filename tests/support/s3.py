"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on PATH or in .tools/bin. Its tests are `slow`.

    url = s3.upload("run/step-1", CHECKPOINTS / "llama-ct")   # s3://BUCKET/run/step-1
    s3.put("run/step-1/config.json", b"{}")

The `s3` fixture gives a test a bucket of its own. Through the AWS variables it points this process at the server, and
any process that the test starts afterwards. A fixture that outlives a test takes `s3_server` and its `environment`.
"""

import contextlib
import json
import os
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.fake_hub import files_in
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.waiting import until

KEY_ID, SECRET = "AKIASTANDINKEYID0001", "StandIn/Secret+ThatMustNotLeak"
LISTER_KEY_ID = "AKIASTANDINKEYID0002"  # may list, and not read; it has the same secret
CREDENTIALS = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


class S3Server:
    def __init__(self, url):
        import boto3
        from botocore.config import Config

        self.url = url
        self.environment = CREDENTIALS | {"AWS_ENDPOINT_URL": url}
        session = boto3.Session(KEY_ID, SECRET, region_name="us-east-1")
        # SeaweedFS now and then answers concurrent uploads with a 500.
        self.client = session.client("s3", endpoint_url=url, config=Config(retries={"total_max_attempts": 4}))

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(self.client, name)


class Bucket:
    def __init__(self, client, name):
        self.client, self.name, self.url = client, name, f"s3://{name}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def put_in_parts(self, key, data, *, finish=True):
        """Its ETag is then no hash of its bytes."""
        target = {"Bucket": self.name, "Key": key}
        target["UploadId"] = self.client.create_multipart_upload(**target)["UploadId"]
        etag = self.client.upload_part(**target, PartNumber=1, Body=data)["ETag"]
        if finish:
            parts = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
            self.client.complete_multipart_upload(**target, MultipartUpload=parts)

    def upload(self, prefix, files):
        """A folder, or bytes by file name. Weights go up in parts, as real ones do. Returns the prefix's URL."""
        files = files_in(files) if isinstance(files, Path) else files

        def put(name):
            (self.put_in_parts if name.endswith(".safetensors") else self.put)(f"{prefix}/{name}", files[name])

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(put, files))
        return f"{self.url}/{prefix}"

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    weed = shutil.which("weed") or shutil.which("weed", path=TOOLS)
    if weed is None:
        pytest.skip("needs SeaweedFS: micromamba create -p .tools -c conda-forge seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in {KEY_ID: ["Admin", "Read", "List", "Write"], LISTER_KEY_ID: ["List"]}.items()
    ]
    (folder / "identities.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 2000,  # each bucket takes a few
        "volume.minFreeSpace": 0,
        "s3": "true",
        "s3.config": folder / "identities.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log.txt").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, env={"PATH": os.defpath}, stdout=log, stderr=log)
    try:
        server = S3Server(f"http://127.0.0.1:{ports['s3.port']}")
        until(lambda: process.poll() is not None or _takes_writes(server))
        assert process.poll() is None, (folder / "log.txt").read_text()[-2000:]
        yield server
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()


@pytest.fixture
def s3_proxy(s3, s3_server, monkeypatch):
    """Stands between layerproof and the server. The bucket's own uploads go round it."""
    with Proxy(s3_server.url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
        proxy.shutdown()


def _takes_writes(server):
    from botocore.exceptions import BotoCoreError, ClientError

    with contextlib.suppress(BotoCoreError, ClientError):
        server.new_bucket().put("ready", b"yes")
        return True
    return False
