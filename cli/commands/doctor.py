"""`inkmill doctor`: tries the machine, the model, Redis and the store as the service would use them."""

import argparse

from inkmill.cli.flags import SECTIONS, Subparsers, add_settings, calls_for_sandbox, read_settings
from inkmill.pipeline.checkpoint import SANDBOX


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this machine, Redis and the store",
        description="Check this machine, the model, Redis and the store, with the settings of `up` or of a "
        "worker. It downloads none of the model's weights, and exits with 0 only if it finds no fault.",
    )
    add_settings(parser, SECTIONS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from inkmill.cli.checks.diagnosis import Doctor

    settings = read_settings(args)
    if calls_for_sandbox(settings):
        settings = read_settings(args, model=SANDBOX)
    doctor = Doctor(settings)
    if settings.upstream:
        doctor.examine("upstream", doctor.upstream)
    elif settings.models:
        doctor.examine_shared()
    else:
        usable = doctor.examine("machine", doctor.machine)
        if doctor.examine("model", doctor.model_fits) and usable:
            doctor.examine("kernels", doctor.kernels)
            doctor.examine("job", doctor.job)
    if settings.more_models:
        doctor.examine_others()
    if settings.loras:
        doctor.examine("LoRAs", doctor.loras)
    has_redis = doctor.examine("Redis", doctor.redis)
    if doctor.examine("store", doctor.store):
        if has_redis:
            doctor.examine("pairing", doctor.pairing)
        doctor.examine("links", doctor.links)
    if doctor.faults:
        print(f"Not well: {', '.join(doctor.faults)}.")
    elif doctor.unchecked_models:
        print(f"Not checked: {', '.join(doctor.unchecked_models)}. The rest is well.")
    else:
        print("All is well.")
    return 1 if doctor.faults else 0
