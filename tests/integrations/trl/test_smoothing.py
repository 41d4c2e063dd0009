"""`SFTTrainer` with `label_smoothing_factor`."""

import pytest

from fastalign.integrations.trl import patch, step
from tests.integrations.models import tiny_model
from tests.integrations.trl.trainers import assert_same_training, make_trainer, train

pytestmark = pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_patched_steps_match_stock_ones_in_one_forward(family, tmp_path):
    def build():
        options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
        model = tiny_model(family)
        return make_trainer("SFT", tmp_path, model, label_smoothing_factor=0.2, **options)

    trainer, logits = patch(build()), []
    trainer.model.register_forward_hook(lambda *x: logits.append("logits" in x[2]))
    assert_same_training(train(trainer), train(build()))
    assert logits == [False] * 4


def test_refusals(tmp_path, monkeypatch):
    trainer = make_trainer("SFT", tmp_path, label_smoothing_factor=0.2)
    forward = trainer.model.forward
    for owner, name, value, message in [
        (trainer, "label_smoother", lambda *_: None, "its own label_smoother"),
        (trainer, "compute_loss", lambda *_: None, "its own compute_loss and label smoothing"),
        (step, "is_tested", lambda: False, "only on the tested releases"),
    ]:
        with monkeypatch.context() as changed:
            changed.setattr(owner, name, value)
            with pytest.raises(NotImplementedError, match=message):
                patch(trainer)
    assert trainer.model.forward is forward
