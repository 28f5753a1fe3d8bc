"""Applies the manifests to a real, throwaway kube-apiserver: `python -m tests.deploy.admission`.

It checks every field, and the pods against the restricted security standard. No pod is run. It is kept out of
the suite because the server is a large download.
"""

import secrets
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import yaml

from harness.ports import free_port
from harness.waiting import until
from inkmill.cli.up.conda import conda_program
from inkmill.cli.up.processes import Child
from tests.deploy.files import KUBERNETES_VERSION, kubectl, manifests, run

ETCD_VERSION = "3.4.16"


def start_control_plane(folder, stack):
    """Returns the flags with which kubectl reaches it."""
    token, port = secrets.token_hex(), free_port()
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", "2048")
    commands = [
        [
            conda_program("etcd", ETCD_VERSION, "etcd"),
            *(
                f"--listen-client-urls={etcd}",
                f"--advertise-client-urls={etcd}",
                f"--listen-peer-urls={peers}",
            ),
        ],
        [
            conda_program("kubernetes-server", KUBERNETES_VERSION, "kube-apiserver"),
            *(f"--etcd-servers={etcd}", "--cert-dir=.", "--token-auth-file=tokens", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
        ],
    ]
    log = stack.enter_context((folder / "log").open("wb"))
    for command in commands:
        stack.callback(Child(command, output=log, folder=folder).wait, 0)
    server = f"https://127.0.0.1:{port}"
    until(lambda: is_ready(server, token), 120, "kube-apiserver")
    trust = f"--certificate-authority={folder}/apiserver.crt"
    return [
        "--kubeconfig=/dev/null",
        f"--cache-dir={folder}",
        f"--server={server}",
        f"--token={token}",
        trust,
    ]


def is_ready(server, token):
    try:
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.get(f"{server}/readyz", headers=headers, verify=False, trust_env=False).is_success
    except httpx.TransportError:
        return False


def main():
    built_in = [each for each in manifests().values() if not each["apiVersion"].startswith("keda.sh")]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        flags = start_control_plane(Path(folder), stack)
        apply = ("apply", "--validate=strict", "--warnings-as-errors", "--filename=-")
        print(kubectl(*flags, *apply, input=yaml.safe_dump_all(built_in)), end="")


if __name__ == "__main__":
    main()
