"""`inkmill compare`: the same jobs through the service and through a reference, pixel by pixel."""

import argparse
import io
import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inkmill.cli.flags import Subparsers
from inkmill.infra.errors import Misconfigured

if TYPE_CHECKING:
    from inkmill.cli.checks.parity import Answer


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="check the engine's pictures against the reference's",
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
    parser.add_argument(
        "--makers", type=Path, metavar="CLONE", help="for HunyuanImage: its makers' repository"
    )
    parser.add_argument("--makers-python", default=sys.executable, help="a Python with what their code needs")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="keep both sides' pictures here")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from inkmill.cli.checks import hunyuan_parity, parity
    from inkmill.pipeline import catalog
    from inkmill.pipeline.diffusion.model import PictureModel
    from inkmill.pipeline.families.hunyuan_image.model import HunyuanImage
    from inkmill.pipeline.family import Limits

    model = catalog.open_model(args.model, args.revision, Limits())
    if not isinstance(model, PictureModel):
        raise Misconfigured(f"compare checks pictures, and {args.model} makes none.")
    if isinstance(model, HunyuanImage):
        if not args.makers:
            raise Misconfigured("diffusers has no HunyuanImage. Give its makers' repository with --makers.")
        requests = hunyuan_parity.cases(model, args.steps)
        ours, precision = _our_answers(args, requests)
        theirs = hunyuan_parity.makers_answers(model, requests, args.makers, args.makers_python)
        print(f"Mean and largest difference from the makers' code in {precision}, of 255")
    else:
        if not find_spec("diffusers"):
            raise Misconfigured(
                "compare needs diffusers. In inkmill's checkout, run: pip install '.[compare]'"
            )
        requests = parity.cases(model.architecture, args.steps)
        ours, precision = _our_answers(args, requests)
        reference = parity.Diffusers(model, args.revision, args.device, precision)
        theirs = {name: parity.Answer("", reference.draw(request)) for name, request in requests.items()}
        print(f"Mean and largest difference from diffusers in {precision}, of 255")
    agreed = [_report(args, name, ours[name], theirs[name]) for name in requests]
    return int(not all(agreed))


def _our_answers(args: argparse.Namespace, requests: Mapping[str, Any]) -> tuple[dict[str, "Answer"], str]:
    """Each job's answer, and the precision that made them."""
    from PIL import Image

    from inkmill.cli.checks.parity import Answer
    from inkmill.cli.up.private_service import private_service
    from inkmill.client import Client, InkmillError

    chosen = {
        "--model": args.model,
        "--revision": args.revision,
        "--device": args.device,
        "--precision": "fp32",
    }
    flags = [f"{flag}={value}" for flag, value in chosen.items() if value]
    answers = {}
    try:
        with Client(args.url) if args.url else private_service(*flags) as client:
            for name, request in requests.items():
                job = client.generate(request)
                image = None
                if request.get("output") != "text":
                    image = Image.open(io.BytesIO(client.download(job.output[0]))).convert("RGBA")
                answers[name] = Answer(job.text or "", image)
    except InkmillError as error:
        raise Misconfigured(str(error)) from error
    return answers, str((job.run or {})["precision"])


def _report(args: argparse.Namespace, name: str, ours: "Answer", theirs: "Answer") -> bool:
    """Print one job's line, and say whether the two sides agree."""
    import numpy as np

    difference = np.array([0.0])
    if ours.image and theirs.image:
        difference = np.array([255.0])
        if ours.image.size == theirs.image.size:
            difference = np.abs(np.asarray(ours.image, dtype=float) - np.asarray(theirs.image, dtype=float))
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
            ours.image.save(args.output / f"{name}.inkmill.png")
            theirs.image.save(args.output / f"{name}.{'makers' if args.makers else 'diffusers'}.png")
    verdict = "ok"
    if difference.mean() > args.tolerance:
        verdict = "DIFFERS"
    if ours.words != theirs.words:
        verdict = "DIFFERS in its words"
    print(f"{name:<16} {difference.mean():8.4f} {difference.max():4.0f}  {verdict}")
    return verdict == "ok"
