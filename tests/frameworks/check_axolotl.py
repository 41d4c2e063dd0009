"""Three steps of axolotl's own training, with and without the plugin."""

import json
import os
import tempfile
from pathlib import Path

from tests.frameworks.tiny import STEPS, alpaca_file, assert_trains_as_stock, save

os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"


def train(output, patched):
    from axolotl.cli.train import do_cli

    plugins = {"plugins": ["fastalign.integrations.axolotl.FastalignPlugin"]} if patched else {}
    Path(f"{output}.yml").write_text(json.dumps(config | plugins | {"output_dir": output}))
    do_cli(f"{output}.yml")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        config = STEPS | {
            "base_model": save(Path(folder, "model")),
            "datasets": [{"path": alpaca_file(Path(folder, "data.jsonl")), "type": "alpaca"}],
            "dataset_prepared_path": f"{folder}/prepared",
            "dataset_num_proc": 1,
            "sequence_len": 128,
            "micro_batch_size": 2,
            "save_steps": 3,
            "optimizer": "sgd",
            "bf16": False,
            "seed": 1,
        }
        assert_trains_as_stock(train, folder)
