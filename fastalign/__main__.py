"""`python -m fastalign check`: compares every backend with float64 on this machine."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from fastalign import __version__
from fastalign.backends.registry import NAMES
from fastalign.backends.verify import report


def _device(text: str) -> torch.device:
    try:
        device = torch.empty(0, device=text).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0]
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {reason}") from error
    if device.type == "meta":
        raise argparse.ArgumentTypeError("'meta' tensors hold no values to compare")
    return device


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m fastalign")
    summary = "compare each backend with float64 on this machine, and print a report in Markdown"
    check = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="The exit status is 1 if a backend gives wrong results or raises, or if one that "
        "--backend names cannot run.",
    )
    check.add_argument(
        "--backend", action="append", choices=NAMES, help="check only this one; may be repeated"
    )
    check.add_argument(
        "--device",
        action="append",
        type=_device,
        help="such as cuda:1; may be repeated (default: the CPU, and one GPU of each model)",
    )
    options = parser.parse_args(arguments)

    devices = list(dict.fromkeys(options.device or report.default_devices()))
    print(report.environment(__version__, devices), end="\n\n", flush=True)
    results = [
        result
        for name in dict.fromkeys(options.backend or NAMES)
        for result in report.examine(name, devices)
    ]
    print(report.table(results))
    required = options.backend is not None
    return int(any(result.failures or (required and result.refusal) for result in results))


if __name__ == "__main__":
    sys.exit(main())
