"""Scores the sandbox that a service is running: `python -m training.score --url URL`."""

import argparse
import io
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence

from PIL import Image

from inkmill.client import Client
from training import exam

PASS_MARK = 0.9
DEFAULT_SIDE = 128


def ask(client: Client, prompt: str, **fields: object) -> Image.Image:
    job = client.generate({"prompt": prompt, **fields})
    return Image.open(io.BytesIO(client.download(job.output[0])))


def sit(
    client: Client, questions: Sequence[exam.Question], fields: Mapping[str, object]
) -> dict[str, list[bool]]:
    marks = defaultdict(list)
    for seed, question in enumerate(questions):
        images = exam.reference(question, DEFAULT_SIDE, DEFAULT_SIDE)
        picture = ask(client, question.prompt, images=images, seed=seed, **fields)
        for name, right in exam.mark(question, picture).items():
            marks[name].append(right)
    return marks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="default: INKMILL_URL, or the local service")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--edits", type=int, default=50, help="of each kind")
    parser.add_argument("--size", help="WxH (default: the model's)")
    parser.add_argument("--guidance", action="store_true", help="guide at a scale of 2")
    options = parser.parse_args()
    fields = {"size": options.size, "true_cfg_scale": 2 if options.guidance else None}

    passed = True
    with Client(options.url) as client:
        for paper, questions in {"draw": exam.drawings(options.prompts), **exam.edits(options.edits)}.items():
            for name, marks in sit(client, questions, fields).items():
                print(
                    f"{paper:<22} {name:<15} {sum(marks):>3}/{len(marks):<3} {sum(marks) / len(marks):>7.1%}"
                )
                passed &= sum(marks) >= PASS_MARK * len(marks)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
