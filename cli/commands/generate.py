"""`inkmill generate`: one job, from a prompt to a file."""

import argparse
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from inkmill.cli.flags import Subparsers
from inkmill.cli.inputs.decoding import add_encoding, decode
from inkmill.cli.inputs.flags import Fields, add_command, imply_from_suffix, job_options
from inkmill.cli.main import INTERRUPTED
from inkmill.cli.remote import (
    ASK_THE_OPERATOR,
    PATIENT_RETRY_SECONDS,
    Mistake,
    connect,
    local_path,
    print_json,
    printable,
    say,
)
from inkmill.client import Client, InkmillError, Job, JobFailed, Output, Progress, Text


def register(subparsers: Subparsers) -> None:
    add_command(
        subparsers, "generate", "make a picture, an edit, text or speech, and save it", _declare, _run
    )


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="What to draw, or how to change --image. `-` reads standard input.")
    parser.add_argument(
        "-o",
        "--output",
        type=local_path,
        metavar="FILE",
        help="Its extension picks the format. In a folder (by default this one) it is named after the job. "
        "`-` is standard output, where text goes unless this is given.",
    )
    add_encoding(parser)
    parser.add_argument("--json", action="store_true", help="Print the job, and not the files' names.")


def _run(args: argparse.Namespace, fields: Fields) -> int:
    prompt = args.prompt
    if prompt == "-":
        prompt = decode(sys.stdin.buffer.read(), "the prompt", args.encoding).rstrip("\n")
    values = {"prompt": prompt, **args.input}
    printing = args.output in (None, "-") and _writes(values, fields)
    piping = args.output == "-" and not printing
    if piping and (args.json or values.get("n", 1) != 1 or sys.stdout.isatty()):
        raise Mistake("-o - writes one file to a pipe, so it cannot go with --json, -n or a terminal.")
    if not (printing or piping):
        _prepare_target(args.output or ".", values, fields)
    # A pipe gets the text once it is final, because what a retry rewrites could not be taken back.
    typing = printing and not args.json and sys.stdout.isatty()
    with connect(args, PATIENT_RETRY_SECONDS) as client:
        key, job = uuid.uuid4().hex, None
        try:
            job = client.submit(values, idempotency_key=key, **job_options(args))
            early_warnings = job.warnings
            for warning in early_warnings:
                say(f"Warning: {warning}")
            job = _watch(client, job, typing)
            for warning in job.warnings:
                if warning not in early_warnings:
                    say(f"Warning: {warning}")
        except KeyboardInterrupt:
            with connect(args) as hasty:
                # If Ctrl-C came during the POST, the job may exist. Repeating the key finds out its id.
                job = hasty.cancel(job or hasty.submit(values, idempotency_key=key, **job_options(args)))
            say(f"Job {job.id} {'was canceled' if job.status == 'canceled' else 'had already ended'}.")
            return INTERRUPTED
        except InkmillError:
            if job:
                say(f"The job may still finish: `inkmill jobs show {job.id} -o FILE` saves it.")
            raise
        if args.json:
            print_json(job.raw)
        if job.status != "succeeded":
            raise JobFailed(job)
        if piping:
            sys.stdout.buffer.write(client.download(job.output[0]))
        paths = [] if printing or piping else client.save(job, args.output or ".")
    if printing and not args.json:
        print("" if typing else job.text or "")
    if job.revised_prompt:
        say(f"Revised prompt: {job.revised_prompt}")
    for output in job.output:
        kept = f", kept in the store as {output.key}" if job.destination else ""
        say(f"{_facts(output)}, {job.timings.get('total_seconds', 0):.1f} s{kept}")
    if paths and not args.json:
        print(*paths, sep="\n")
    return 0


def _writes(values: dict[str, object], fields: Fields) -> bool:
    return "output" in fields and values.get("output", fields["output"].default) == "text"


def _facts(output: Output) -> str:
    if output.width:
        return f"{output.width}x{output.height}, seed {output.seed}"
    if output.raw.get("finish_reason") == "length":
        return "Cut off at its limit of tokens"
    return f"{output.bytes:,} bytes of {output.content_type.partition(';')[0]}"


def _prepare_target(target: str, values: dict[str, object], fields: Fields) -> None:
    """Check that the result can be saved, before the job is paid for."""
    path = Path(target)
    is_folder = path.is_dir() or target.endswith(("/", os.sep))
    try:
        known = is_folder or not path.suffix or imply_from_suffix(path.suffix, values, fields)
    except ValueError as clash:
        raise Mistake(f"{path.name} ends in {path.suffix}, but {clash}.") from None
    if not known and "output_format" in fields and not _writes(values, fields):
        formats = ", ".join(map(str, fields["output_format"].choices))
        raise Mistake(f"{path.name} ends in {path.suffix}, but the formats are {formats}.")
    folder = path if is_folder else path.parent
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(path if path.exists() else folder, os.W_OK)):
        raise Mistake(f"{target} cannot be written.")


def _watch(client: Client, job: Job, typing: bool) -> Job:
    with tqdm(total=job.progress.steps, unit="step", leave=False, disable=None, dynamic_ncols=True) as bar:
        shown, begun = "", False
        for event in client.watch(job, previews=False):
            if isinstance(event, Job):
                job = event
            elif isinstance(event, Text) and typing:
                bar.close()
                lines = map(printable, event.delta.replace("\t", "    ").split("\n"))
                print("\n[Starting again]\n" * event.restarted + "\n".join(lines), end="", flush=True)
                begun = True
            elif isinstance(event, Text):
                bar.set_postfix_str(printable(event.text[-40:]))
            elif isinstance(event, Progress) and event.status in ("queued", "running") and not begun:
                stage = _stage(event)
                if bar.disable and stage != shown:  # not a terminal, so a line for each stage
                    say(stage)
                elif stage != shown:
                    bar.bar_format = "{desc} [{elapsed}]" if event.status == "queued" else None
                    bar.set_description_str(stage)
                shown = stage
                bar.update(event.step - bar.n)
    return job


def _stage(progress: Progress) -> str:
    if progress.waiting_for_model:
        return "Waiting for its model"
    if progress.model_not_loaded:
        return f"Queued, but its model failed to load. {ASK_THE_OPERATOR}"
    if progress.status == "running":
        return "Running"
    place = f"{progress.queue_position} ahead" if progress.queue_position else "next in line"
    return f"Queued, {place}" + (", waiting for a worker" if progress.waiting_for_worker else "")
