import itertools
import sys

import pytest

from .runs import EXAMPLES, PAIRS, run, write_rows

sys.path.insert(0, str(EXAMPLES))

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role not in ('system', 'user', 'assistant') %}"
    "{{ raise_exception('bad role') }}{% endif %}"
    "{{ '<s>' + m.role + '\n' + m.content + '</s>\n' }}{% endfor %}"
    "{{ '<s>assistant\n' if add_generation_prompt }}"
)


def save_tiny_model(path, family="llama", template=TEMPLATE, seed=0, **options):
    """A random model over single characters. As in many real ones, padding is the stop token."""
    import tokenizers
    import torch
    import transformers

    symbols = ["</s>", "<s>", "<unk>", "\n", *map(chr, range(32, 127))]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [], unk_token="<unk>")
    )
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(path)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=options.pop("vocab_size", len(symbols)),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        bos_token_id=1,
        eos_token_id=0,
        initializer_range=0.1,
        attention_dropout=0.5,
        tie_word_embeddings=True,
        **options,
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return str(path)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", PAIRS)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), seed=1)


@pytest.fixture
def train(tiny_model, pairs_file, tmp_path, monkeypatch):
    """`train("dpo --use_peft")` takes three small steps, and returns the run's folder."""
    monkeypatch.setattr("toy_data.plot", lambda *_: None)  # It takes longer than the training.
    numbers = itertools.count()

    def train(command, *more):
        folder = tmp_path / f"run{next(numbers)}"
        script, *flags = command.split()
        given = ["--model_name_or_path", tiny_model, "--dataset_name", pairs_file]
        run(script, *given, "--output_dir", folder, *flags, *more)
        return folder

    return train
