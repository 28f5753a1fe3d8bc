"""A Redis with replicas and a Sentinel, on loopback."""

from contextlib import suppress

import redis

from harness.servers import RedisServer
from harness.waiting import until
from inkmill.cli.up.embedded_redis import redis_program

NAME = "inkmill"


class SentinelServer(RedisServer):
    def __init__(self, folder, primary):
        super().__init__(folder)
        (folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\n"
            f"sentinel monitor {NAME} 127.0.0.1 {primary.port} 1\n"
            f"sentinel down-after-milliseconds {NAME} 2000\n"
            f"sentinel failover-timeout {NAME} 3000\n"
        )
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2, decode_responses=True)

    def command(self):
        return [redis_program(), self.folder / "sentinel.conf", "--sentinel"]


class ReplicatedRedis:
    """Gives a running `primary` replicas. It stands in for a RedisServer as `Cluster.redis`."""

    def __init__(self, primary, replicas=2):
        self.primary = primary
        self.servers = [primary]
        primary.client.config_set("repl-diskless-sync-delay", 0)
        for number in range(replicas):
            self.servers.append(RedisServer(primary.folder.with_name(f"replica-{number}")))
            self._start_as_replica(self.servers[-1])
        self.sentinel = SentinelServer(primary.folder.with_name("sentinel"), primary).start()
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/{NAME}/0"
        self.until_in_step()

    @property
    def client(self):
        return self.primary.client

    @property
    def replicas(self):
        return [server for server in self.servers if server is not self.primary]

    def until_in_step(self):
        def in_step():
            known = self.sentinel.client.sentinel_slaves(NAME)
            linked = [
                each for each in known if each["flags"] == "slave" and each["master-link-status"] == "ok"
            ]
            return len(linked) == len(self.replicas)

        until(in_step, 60)

    def cut_replication(self):
        """The replicas stay up, and hear nothing more from this primary."""
        for replica in self.replicas:
            replica.client.config_set("masterauth", "a password that the primary does not have")
        self.client.client_kill_filter(_type="slave")

    def fail_over(self):
        """Kill the primary, wait for another, and bring the old one back as its replica."""
        old = self.primary
        old.kill()
        for replica in self.replicas:
            replica.client.config_set("masterauth", "")

        def promoted():
            with suppress(redis.RedisError):
                port = self.sentinel.client.sentinel_master(NAME)["port"]
                return [server for server in self.replicas if server.port == port]

        [self.primary] = until(promoted, 60)
        self._start_as_replica(old)

    def kill(self):
        for server in (self.sentinel, *self.servers):
            server.kill()

    def _start_as_replica(self, server):
        server.options = [
            "--replicaof",
            "127.0.0.1",
            str(self.primary.port),
            "--repl-diskless-sync-delay",
            "0",
        ]
        server.start()
        until(lambda: server.client.info("replication")["master_link_status"] == "up", 60)
