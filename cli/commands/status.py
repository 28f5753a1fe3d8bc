"""`inkmill status`: each model's queue, and the workers."""

import argparse

from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import add_action, print_json, print_table
from inkmill.client import Client
from inkmill.client.records import Json

_WORKER_COLUMNS = ("id", "model", "state", "device", "precision", "jobs")


def register(subparsers: Subparsers) -> None:
    add_action(subparsers, "status", "show the queues and the workers", _run)


def _run(client: Client, args: argparse.Namespace) -> int:
    fleet = client.fleet()
    if args.json:
        print_json(fleet)
        return 0
    loads = [
        (name, load["queued"], load["running"], f"{load['backlog_seconds']:.0f} s", _wanted(load))
        for name, load in fleet["models"].items()
    ]
    print_table(("model", "queued", "running", "backlog", "workers wanted"), loads)
    print()
    if workers := list(map(_worker_row, fleet["workers"])):
        print_table(("worker", *_WORKER_COLUMNS[1:]), workers)
    else:
        print("No worker is running. Jobs wait until one starts: `inkmill worker`.")
    for worker in fleet["workers"]:
        if worker.get("fault"):
            print(f"{worker['model']} failed to load: {worker['fault']}")
    return 0


def _wanted(load: Json) -> str:
    return f"with {load['counted_with']}" if load.get("counted_with") else str(load["desired_workers"])


def _worker_row(worker: Json) -> list[object]:
    if worker["state"] in ("idle", "busy") and not worker.get("resident", True):
        worker = worker | {"state": "away"}
    return [worker.get(name) for name in _WORKER_COLUMNS]
