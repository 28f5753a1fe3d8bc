"""`inkmill compare`: the same jobs through the service and through diffusers, pixel by pixel."""

import argparse
import io
import os
from importlib.util import find_spec
from pathlib import Path

from inkmill.cli.flags import Subparsers
from inkmill.infra.errors import Misconfigured


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="check the engine's pictures against diffusers'",
        description="Run the same jobs through the HTTP API and through diffusers, and compare the pixels. "
        "The service stops before diffusers loads, so one GPU is enough.",
    )
    parser.add_argument("--model", required=True, help="a hub id, a folder, or sandbox")
    parser.add_argument("--revision", help="of a hub id")
    parser.add_argument(
        "--url",
        default=os.environ.get("INKMILL_URL"),
        help="a running service of that model (default: INKMILL_URL, or else a private one in fp32)",
    )
    parser.add_argument("--device", help="default: CUDA if present")
    parser.add_argument("--steps", type=int, default=8, help="for each job (default: %(default)s)")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.5,
        help="the mean difference allowed, of 255 (default: %(default)s)",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="keep both sides' pictures here")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if not find_spec("diffusers"):
        raise Misconfigured("compare needs diffusers. In inkmill's checkout, run: pip install '.[compare]'")
    import numpy as np
    from PIL import Image

    from inkmill.cli.checks.parity import Diffusers, cases
    from inkmill.cli.up.private_service import private_service
    from inkmill.client import Client, InkmillError
    from inkmill.pipeline import catalog
    from inkmill.pipeline.diffusion.model import PictureModel
    from inkmill.pipeline.family import Limits

    model = catalog.open_model(args.model, args.revision, Limits())
    if not isinstance(model, PictureModel):
        raise Misconfigured(f"compare checks pictures, and {args.model} makes none.")
    requests = cases(model.architecture, args.steps)
    chosen = {
        "--model": args.model,
        "--revision": args.revision,
        "--device": args.device,
        "--precision": "fp32",
    }
    flags = [f"{flag}={value}" for flag, value in chosen.items() if value]
    try:
        with Client(args.url) if args.url else private_service(*flags) as client:
            jobs = {name: client.generate(request) for name, request in requests.items()}
            ours = {
                name: Image.open(io.BytesIO(client.download(job.output[0]))) for name, job in jobs.items()
            }
    except InkmillError as error:
        raise Misconfigured(str(error)) from error

    precision = (jobs["plain"].run or {})["precision"]
    reference = Diffusers(model, args.revision, args.device, precision)
    worst = 0.0
    print(f"Mean and largest difference from diffusers in {precision}, of 255")
    for name, request in requests.items():
        theirs = reference.draw(request)
        difference = np.array([255.0])
        if theirs.size == ours[name].size:
            difference = np.abs(np.asarray(ours[name], dtype=float) - np.asarray(theirs, dtype=float))
        mean, worst = difference.mean(), max(worst, difference.mean())
        print(
            f"{name:<16} {mean:8.4f} {difference.max():4.0f}  {'ok' if mean <= args.tolerance else 'DIFFERS'}"
        )
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
            ours[name].save(args.output / f"{name}.inkmill.png")
            theirs.save(args.output / f"{name}.diffusers.png")
    return int(worst > args.tolerance)
