"""Object stores on loopback, with dummy credentials."""

import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"
KEY, SECRET = "dummy-key", "dummy-secret"
AZURE_ACCOUNT, AZURE_KEY = "acct", "a2V5"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


@dataclass
class Server:
    port: int

    @property
    def address(self):
        return f"http://127.0.0.1:{self.port}"

    def use(self, monkeypatch, scheme, port=None):
        """Points this process, and those that it starts, at the server or at a proxy on `port`."""
        address = f"http://127.0.0.1:{port or self.port}"
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
                monkeypatch.delenv(name)
        variables = {
            "s3": {
                "AWS_ENDPOINT_URL": address,
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
            },
            "gs": {
                "GOOGLE_BASE_URL": address,
                "GOOGLE_BEARER_TOKEN": "dummy",
                "GOOGLE_SKIP_SIGNATURE": "true",
            },
            "az": {
                "AZURE_STORAGE_ENDPOINT": f"{address}/{AZURE_ACCOUNT}",
                "AZURE_STORAGE_ACCOUNT_NAME": AZURE_ACCOUNT,
                "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
            },
        }[scheme]
        variables["AWS_EC2_METADATA_DISABLED"] = variables["NO_GCE_CHECK"] = "true"
        variables["AWS_CONFIG_FILE"] = variables["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
        for name, value in variables.items():
            monkeypatch.setenv(name, value)


class S3Server(Server):
    scheme = "s3"

    @functools.cached_property
    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.address,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def new_bucket(self, **options):
        name = f"bucket{secrets.token_hex(4)}"
        self.client.create_bucket(Bucket=name, **options)
        return name

    def contents(self, bucket):
        keys = [
            each["Key"] for each in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])
        ]
        return {key: self.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


class AzureServer(Server):
    scheme = "az"

    @property
    def connection_string(self):
        return (
            f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};"
            f"BlobEndpoint={self.address}/{AZURE_ACCOUNT};"
        )

    def new_bucket(self):
        from azure.storage.blob import BlobServiceClient

        name = f"bucket{secrets.token_hex(4)}"
        with BlobServiceClient.from_connection_string(self.connection_string, retry_total=0) as to:
            to.create_container(name)
        return name


@contextlib.contextmanager
def _running(server, command, folder, check=None, **variables):
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=output, env={**os.environ, **variables}
        )
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", server.port)).close()
                (check or server.new_bucket)()
                break
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"No server:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.1)
        yield server
    finally:
        process.kill()
        process.wait()


def _installed(path):
    if not (TOOLS / path).exists():
        pytest.fail(f"{TOOLS / path} is missing: run .ci/services.sh.")
    return TOOLS / path


def moto(folder):
    server = S3Server(*free_ports(1))
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(server.port)]
    return _running(server, command, folder)


def seaweedfs(folder):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    server = S3Server(ports[0])
    command = [
        _installed("seaweedfs/bin/weed"),
        *("server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        # Each bucket takes several volumes, which are empty files until they are used.
        *("-master.volumeSizeLimitMB=1024", "-volume.max=2000", "-volume.minFreeSpace=0"),
        *("-s3", "-s3.port.iceberg=0", "-s3.config=s3.json"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]

    def stores_bytes():
        server.client.put_object(Bucket=server.new_bucket(), Key="ready", Body=bytes(1 << 16))

    return _running(server, command, folder, stores_bytes)


def azurite(folder):
    server = AzureServer(*free_ports(1))
    command = [
        _installed("azurite/node_modules/.bin/azurite-blob"),
        *("--blobHost", "127.0.0.1", "--blobPort", str(server.port), "--silent"),
        *("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"),
    ]
    return _running(server, command, folder, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}")
