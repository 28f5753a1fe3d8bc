"""Three small models for one worker, and a budget of memory that holds only one of them."""

from harness import random_qwen_image, small_checkpoint, speech_checkpoint

BUDGET_GIB = 3.8 / 1024  # The weights take 2.4, 3.75 and 2.2 MiB.
FAMILIES = {"draw": "qwen-image", "both": "qwen-image-2.1", "speech": "qwen3-tts"}

_PICTURE = {"prompt": "a kite", "width": 64, "height": 64, "num_inference_steps": 2, "seed": 1}
_NO_PICTURE = {"width": None, "height": None, "num_inference_steps": None}
_SPEECH = {"prompt": "The kite rose.", "max_new_tokens": 6, "voice": "eric", "seed": 1} | _NO_PICTURE
JOBS = {"draw": _PICTURE, "both": _PICTURE, "speech": _SPEECH}


def make_checkpoints(root):
    small = speech_checkpoint.SMALL
    wordy = small | {"talker": small["talker"] | {"text_vocab_size": 12_000}}
    return {
        "draw": random_qwen_image.make_checkpoint(root / "draw"),
        "both": small_checkpoint.make_checkpoint(root / "both", small_checkpoint.small_shape()),
        "speech": speech_checkpoint.make_checkpoint(root / "speech", "custom_voice", wordy),
    }


def declared(folders, families=FAMILIES):
    """The value of `--models`."""
    return ",".join(f"{name}={families[name]}:{folder}" for name, folder in folders.items())
