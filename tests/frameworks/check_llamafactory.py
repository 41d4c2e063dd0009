"""Three steps of LLaMA-Factory's own SFT, with and without the manual's lines."""

import json
import sys
import tempfile
from pathlib import Path

from llamafactory.train.tuner import run_exp

from tests.frameworks.tiny import STEPS, alpaca_file, assert_trains_as_stock, lines_for, save


def train(output, patched):
    if not patched:
        return run_exp(config | {"output_dir": output})
    Path(f"{output}.yaml").write_text(json.dumps(config | {"output_dir": output}))
    sys.argv[1:] = [f"{output}.yaml"]
    exec(lines_for("LLaMA-Factory"), {})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        files = {"rows": {"file_name": alpaca_file(Path(folder, "rows.jsonl"))}}
        Path(folder, "dataset_info.json").write_text(json.dumps(files))
        config = STEPS | {
            "model_name_or_path": save(Path(folder, "model")),
            "dataset": "rows",
            "dataset_dir": folder,
            "template": "alpaca",
            "do_train": True,
            "per_device_train_batch_size": 2,
            "report_to": "none",
        }
        assert_trains_as_stock(train, folder)
