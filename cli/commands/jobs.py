"""`inkmill jobs list|show|captions|cancel|delete|retry|webhook`."""

import argparse
import json
import sys
import textwrap
from typing import get_args

from inkmill.cli.flags import Subparsers
from inkmill.cli.remote import (
    add_address,
    connected,
    local_path,
    print_deleted,
    print_json,
    print_table,
    printable,
    wait_explainer,
)
from inkmill.client import Client, Job
from inkmill.client.flows import Filters
from inkmill.client.records import Status

_USUAL_LIMIT = 20
_PAGE = 200


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("jobs", help="list, show, cancel, delete and retry jobs")
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    listing = actions.add_parser("list", help="the newest jobs (the default)")
    show = actions.add_parser("show", help="one job in full")
    captions = actions.add_parser("captions", help="print the sentences of a speech made with timestamps")
    cancel = actions.add_parser("cancel", help="stop jobs")
    delete = actions.add_parser("delete", help="erase jobs, with their inputs and outputs")
    retry = actions.add_parser("retry", help="queue new jobs with the requests and files of ended ones")
    webhook = actions.add_parser("webhook", help="send ended jobs' webhooks again")

    for each in (parser, listing):
        each.add_argument("--status", choices=get_args(Status), default=argparse.SUPPRESS)
        each.add_argument("--group", metavar="NAME", default=argparse.SUPPRESS)
        each.add_argument(
            "--created-after",
            metavar="TIME",
            default=argparse.SUPPRESS,
            help="Such as 2026-12-01T09:00, in UTC.",
        )
        each.add_argument(
            "--owner", metavar="KEY", default=argparse.SUPPRESS, help="For operators: an id, a label or `*`."
        )
        each.add_argument("--limit", type=int, default=argparse.SUPPRESS, help=f"Default: {_USUAL_LIMIT}.")
    captions.add_argument("id")
    captions.add_argument("--format", choices=("vtt", "srt"), default="vtt", help="Default: vtt.")
    show.add_argument("id")
    show.add_argument(
        "-o", "--output", type=local_path, metavar="FILE", help="Wait for it, and save its outputs."
    )
    for each in (cancel, delete, retry, webhook):
        each.add_argument("ids", nargs="+", metavar="ID")
    delete.add_argument(
        "--destinations",
        action="store_true",
        help="Also remove the destinations that still hold their files.",
    )
    runs = {
        parser: _list,
        listing: _list,
        show: _show,
        captions: _captions,
        cancel: _cancel,
        delete: _delete,
        retry: _retry,
        webhook: _resend_webhook,
    }
    for each, run in runs.items():
        add_address(each)
        each.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="Print JSON.")
        each.set_defaults(run=connected(run))


def _list(client: Client, args: argparse.Namespace) -> int:
    jobs: list[Job] = []
    limit = getattr(args, "limit", _USUAL_LIMIT)
    filters = {name: getattr(args, name) for name in Filters.__annotations__ if name in args}
    cursor = None
    while True:
        count = min(limit - len(jobs), _PAGE)
        page = client.jobs(limit=count, cursor=cursor, **filters)
        jobs += page.data
        if not (cursor := page.next) or len(jobs) >= limit:
            break
    return _print_jobs(args, jobs)


def _show(client: Client, args: argparse.Namespace) -> int:
    job = _wait(client, args.id) if args.output else client.get(args.id)
    saved = client.save(job, args.output) if args.output else []
    if "json" in args:
        print_json(job.raw)
        return 0
    facts = [
        ("id", job.id),
        ("status", _state(job)),
        ("model", job.model),
        *((name, job.raw[name]) for name in ("owner", "group", "destination") if job.raw.get(name)),
        ("created", f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"),
        *((name, json.dumps(value, ensure_ascii=False)) for name, value in job.input.items()),
        *((name, f"{seconds:.2f}") for name, seconds in job.timings.items()),
        *(("warning", warning) for warning in job.warnings),
        *([("error", job.error.message)] if job.error else []),
        *((name, job.raw[name]) for name in ("text", "revised_prompt") if job.raw.get(name)),
        *(("output", output.url or "expired") for output in job.output),
        *(("saved", str(path)) for path in saved),
    ]
    width = max(len(name) for name, _ in facts)
    for name, value in facts:
        print(f"{name:{width}}  {printable(value)}")
    return 0


def _captions(client: Client, args: argparse.Namespace) -> int:
    job = _wait(client, args.id)
    captions = client.captions(job, args.format)
    if "json" in args:
        print_json(job.output[0].raw["sentences"])
    else:  # Captions are UTF-8, whatever the terminal's encoding.
        sys.stdout.buffer.write(captions.encode())
    return 0


def _cancel(client: Client, args: argparse.Namespace) -> int:
    return _print_jobs(args, [client.cancel(job_id) for job_id in args.ids])


def _retry(client: Client, args: argparse.Namespace) -> int:
    return _print_jobs(args, [client.retry(job_id) for job_id in args.ids])


def _resend_webhook(client: Client, args: argparse.Namespace) -> int:
    return _print_jobs(args, [client.resend_webhook(job_id) for job_id in args.ids])


def _delete(client: Client, args: argparse.Namespace) -> int:
    for job_id in args.ids:
        client.delete(job_id, destinations=args.destinations)
    print_deleted(args.ids, "json" in args)
    return 0


def _wait(client: Client, job_id: str) -> Job:
    return client.wait(client.get(job_id), on_poll=wait_explainer())


def _print_jobs(args: argparse.Namespace, jobs: list[Job]) -> int:
    if "json" in args:
        print_json([job.raw for job in jobs])
        return 0
    rows = [
        (job.id, _state(job), f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S}", job.model, _gist(job))
        for job in jobs
    ]
    print_table(("id", "status", "created", "model", "prompt"), rows)
    return 0


def _gist(job: Job) -> str:
    return next(iter(textwrap.wrap(str(job.input.get("prompt", "")), 50, max_lines=1, placeholder="...")), "")


def _state(job: Job) -> str:
    if job.progress.waiting_for_model:
        return "waiting for its model"
    if job.status == "running":
        return f"running {job.progress.step}/{job.progress.steps}"
    if job.progress.model_not_loaded:
        return "queued, its model failed to load"
    if job.raw.get("waiting_for_jobs"):
        return "queued, after another job"
    return f"queued, {job.progress.queue_position} ahead" if job.progress.queue_position else job.status
