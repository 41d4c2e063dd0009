"""`make test-families`: checks every causal family, and writes docs/model-families.md.

Each family runs in a fork with limits of its own, and leaves a file in `--results`. A family that
has one is not run again unless it is named, so an interrupted sweep goes on where it stopped.
"""

import argparse
import gc
import json
import math
import multiprocessing
import resource
import sys
import time
import warnings
from pathlib import Path

import psutil
import torch
import transformers

from tests.integrations.families import page
from tests.integrations.families.check import check
from tests.integrations.families.small import FAMILIES

_SECONDS_EACH, _BYTES_EACH = 30, 4 << 30


def _record(family, path):
    limit = psutil.Process().memory_info().vms + _BYTES_EACH
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    result = {}
    for fields in check(family):
        result |= fields
        path.write_text(json.dumps(result))


def _run(family, path):
    partial = path.with_suffix(".partial")
    partial.write_text("{}")
    child = multiprocessing.get_context("fork").Process(target=_record, args=(family, partial))
    child.start()
    child.join(_SECONDS_EACH)
    child.kill()
    child.join()
    result = json.loads(partial.read_text())
    if child.exitcode:
        result["died" if result else "unbuilt"] = f"exit code {child.exitcode}"
    path.write_text(json.dumps(result))
    partial.unlink()
    print(family, result, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="run these again")
    parser.add_argument("--results", type=Path, default=Path("runs/families"))
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"Transformers has no causal family {', '.join(sorted(unknown))}")
    deadline = time.monotonic() + options.seconds
    paths = {family: options.results / f"{family}.json" for family in FAMILIES}
    options.results.mkdir(parents=True, exist_ok=True)
    for family in options.families:
        paths[family].unlink(missing_ok=True)

    torch.set_num_threads(1)  # a fork inherits no threads
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    list(check("llama"))  # pays for the lazy imports once
    gc.freeze()
    for family, path in paths.items():
        if not path.exists():
            if time.monotonic() > deadline:
                sys.exit("Out of time. Run again to go on.")
            _run(family, path)

    results = {family: json.loads(path.read_text()) for family, path in paths.items()}
    if failed := [family for family, result in results.items() if page.failed(result)]:
        sys.exit(f"Neither right nor refused: {' '.join(failed)}")
    page.PAGE.write_text(page.render(results))


if __name__ == "__main__":
    main()
