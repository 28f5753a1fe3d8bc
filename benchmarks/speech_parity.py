"""Speaks the same greedy jobs with our engine and with the makers' package, in fp32, and compares them."""

import argparse
import io
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr

from harness.qwen_tts import ask_reference
from inkmill import pipeline
from inkmill.pipeline.checkpoint import Checkpoint

TEXTS = ("The kite rose over the blue sea, and the children ran after it.", "风筝飞过了蓝色的大海。")
RATE = 24_000
TOKENS = 200  # The makers' decoder forgets most of its past after 300 frames, and ours does not.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ref-audio", type=Path, help="for a Base checkpoint: at most 8 s of a voice")
    parser.add_argument("--ref-text", help="what it says")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("speech-parity"), help="for both sides' files"
    )
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    checkpoint = Checkpoint.locate(args.model)
    checkpoint.fetch("*")
    loaded = pipeline.load(checkpoint.folder, device=args.device, precision="fp32")
    config = loaded.engine.config
    if config.model.kind == "CustomVoice":
        voice = {"voice": next(iter(config.talker.spk_id))}
    elif config.model.kind == "VoiceDesign":
        voice = {"instructions": "A calm, low voice."}
    elif args.ref_audio and args.ref_text:
        samples, rate = soundfile.read(args.ref_audio, always_2d=True)
        voice = {"ref_audio": args.output / "recording.wav", "ref_text": args.ref_text}
        soundfile.write(voice["ref_audio"], soxr.resample(samples.mean(axis=1), rate, RATE), RATE)
    else:
        parser.error("This checkpoint clones a voice, so it needs --ref-audio and --ref-text.")

    jobs = [{"prompt": text, "max_new_tokens": TOKENS} | voice for text in TEXTS]
    answers = ask_reference([{"folder": checkpoint.folder, "input": job} for job in jobs], args.device)
    agreed = True
    for index, (job, answer) in enumerate(zip(jobs, answers, strict=True)):
        task = loaded.start(**job, temperature=0)
        ours, _ = soundfile.read(io.BytesIO(loaded.finish(task)[0].data))
        theirs = np.array(answer["samples"])
        soundfile.write(args.output / f"{index}.inkmill.wav", ours, RATE)
        soundfile.write(args.output / f"{index}.reference.wav", theirs, RATE)
        if task.speech.codes == answer["codes"]:
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            print(f"Text {index}: the codes are the same. The sound differs by {error:.3%}.")
            agreed &= error < 0.01
        else:
            pairs = zip([*task.speech.codes, None], [*answer["codes"], None], strict=False)
            frame = next(frame for frame, (first, second) in enumerate(pairs) if first != second)
            print(f"Text {index}: the codes DIFFER from frame {frame} on.")
            agreed = False
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
