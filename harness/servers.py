"""Redis and SeaweedFS, installed on first use. Each can be killed, and started again with its data."""

import os
import signal
from pathlib import Path

import boto3
import redis
import trustme
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from harness.ports import free_port
from harness.waiting import until
from inkmill.cli.up.conda import conda_program
from inkmill.cli.up.embedded_redis import DURABLE, redis_program
from inkmill.cli.up.processes import Child

SEAWEEDFS_VERSION = "4.18"
VALKEY_VERSION = "9.1.0"


class Server:
    """A server process. A subclass gives its `command`, and says in `answers` whether it is ready."""

    def __init__(self, folder):
        self.folder = folder
        self.child = None
        folder.mkdir(parents=True, exist_ok=True)

    def start(self):
        with (self.folder / "output.log").open("ab") as output:
            self.child = Child(
                self.command(), environment=self.environment(), output=output, folder=self.folder
            )
        until(self.answers, 90, f"{type(self).__name__} in {self.folder}")
        return self

    def environment(self):
        return None

    def kill(self):
        if self.child:
            self.child.wait(0)

    def pause(self):
        os.kill(self.child.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.child.pid, signal.SIGCONT)


class RedisServer(Server):
    def __init__(self, folder, *options):
        super().__init__(folder)
        self.options = options
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def command(self):
        return [
            redis_program(),
            "--bind",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--dir",
            self.folder,
            *DURABLE,
            *self.options,
        ]

    def answers(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False


class ValkeyServer(RedisServer):
    def command(self):
        return [conda_program("valkey-server", VALKEY_VERSION, "valkey-server"), *super().command()[1:]]


class ValkeySentinel(ValkeyServer):
    def command(self):
        settings = self.folder / "sentinel.conf"
        settings.write_text(f"bind 127.0.0.1\nport {self.port}\n")
        return [super().command()[0], settings, "--sentinel"]


class TlsRedisServer(RedisServer):
    """It listens for TLS too, at `tls_port`, as `localhost`. Clients trust the file `authority`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.tls_port, self.authority, signer = free_port(), folder / "authority.pem", trustme.CA()
        signer.cert_pem.write_to_path(self.authority)
        signer.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")

    def command(self):
        identity = self.folder / "server.pem"
        return [
            *super().command(),
            *("--tls-port", str(self.tls_port), "--tls-auth-clients", "no"),
            *("--tls-cert-file", identity, "--tls-key-file", identity),
        ]


class S3Server(Server):
    """SeaweedFS, which checks signatures and expiry. `variables` are what a client of it needs."""

    bucket = "inkmill"

    def __init__(self, folder):
        super().__init__(folder)
        self._ports = {part: free_port(10_000) for part in ("master", "volume", "filer", "s3")}
        self.url = f"http://127.0.0.1:{self._ports['s3']}"
        self.variables = {
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.Session("test-access-key", "test-secret-key", region_name="us-east-1").client(
            "s3",
            endpoint_url=self.url,
            config=Config(retries={"total_max_attempts": 1}, read_timeout=5, s3={"addressing_style": "path"}),
        )

    def command(self):
        return [
            conda_program("seaweedfs", SEAWEEDFS_VERSION, "weed"),
            *("server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64"),
            *("-volume.max=50", "-s3", "-s3.port.iceberg=0"),
            *(f"-{part}.port={port}" for part, port in self._ports.items()),
        ]

    def environment(self):
        return os.environ | self.variables

    def kill(self):
        super().kill()
        for part, port in self._ports.items():
            Path(f"/tmp/seaweedfs-{part}-grpc-{port + 10_000}.sock").unlink(missing_ok=True)

    def answers(self):
        """Try a write, because the port opens before the server can store anything.

        Even then, its next write waits until it has run for 15 s.
        """
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            return self.client.put_object(Bucket=self.bucket, Key="ready", Body=bytes(4096))
        except (BotoCoreError, ClientError):
            return False
