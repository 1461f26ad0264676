"""Whole torch models, translated into the other hosts and called at sizes that were no samples."""

import numpy as np
import pytest
import torch
from support.translation import assert_same, hosts_but
from torch import nn

import crossgrad as cg

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = {"vocab_size": 30, "use_cache": False}


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ids(batch, length):
    return np.random.default_rng([batch, length]).integers(0, 30, (batch, length))


def tokens(batch, length):
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids(batch, length) * mask, "attention_mask": mask.astype(np.int64)}


def two_texts(batch, length):
    return {**tokens(batch, length), "decoder_input_ids": ids(batch, 2 * length - 7)}


def pictures(batch, length):
    return {"pixel_values": floats(batch, 3, 16, 16)}


def speech(batch, length):
    return {"input_features": floats(batch, 4, 12), "decoder_input_ids": ids(batch, length)}


def sequences(batch, length):
    return floats(batch, length, 4)


def padded_sequences(batch, length):
    return {
        "src": sequences(batch, length),
        "src_key_padding_mask": tokens(batch, length)["attention_mask"] == 0,
    }


WHISPER = {
    "d_model": 8,
    "num_mel_bins": 4,
    "max_source_positions": 6,
    "pad_token_id": 0,
    **TEXT,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 12 for side in ("encoder", "decoder")},
}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}
# The class, its settings, its input, and whether training mode draws nothing.
TRANSFORMERS = {
    "BertForMaskedLM": ({**ENCODER, **TEXT}, tokens, False),
    "GPT2LMHeadModel": ({"n_embd": 8, "n_layer": 1, "n_head": 2, **TEXT}, tokens, False),
    "LlamaForCausalLM": ({**ENCODER, "num_key_value_heads": 1, **TEXT}, tokens, True),
    "T5Model": (
        {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, **TEXT},
        two_texts,
        False,
    ),
    "ViTModel": ({**ENCODER, "image_size": 16, "patch_size": 8}, pictures, True),
    "ResNetModel": ({**STAGES, "embedding_size": 4, "layer_type": "basic"}, pictures, True),
    "ConvNextModel": ({**STAGES, "num_stages": 2, "drop_path_rate": 0.2}, pictures, False),
    "WhisperModel": (WHISPER, speech, True),
}
LAYERS = {
    "LSTM": (lambda: nn.LSTM(4, 5, 2, batch_first=True, dropout=0.3, bidirectional=True), sequences),
    "GRU": (lambda: nn.GRU(4, 5, 2, batch_first=True), sequences),
    "TransformerEncoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 1),
        padded_sequences,
    ),
}


def translated_freely(model, host, make_input, **options):
    translated = cg.translate(model, host, make_input(2, 5), make_input(3, 6), **options)
    program = translated._parts.program if host == "tensorflow" else translated._program
    assert not program.limits
    return translated


def transformer(name):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return cg.wrap(kind(kind.config_class(**TRANSFORMERS[name][0])))


def has_training_mode(name, host):
    """Checks in the other hosts are slow, so only two models are trained there."""
    return host == "torch" or name in ("ResNetModel", "LSTM")


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("host", hosts_but())
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformers_architecture(name, host):
    model, (_, make_input, draws_nothing) = transformer(name), TRANSFORMERS[name]
    train = has_training_mode(name, host)
    translated = translated_freely(model, host, make_input, train=train)
    assert_same(translated, host, model, make_input(6, 9), train=train and draws_nothing)


@pytest.mark.parametrize("host", hosts_but())
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_a_layer_of_torch(name, host):
    torch.manual_seed(0)
    build, make_input = LAYERS[name]
    model = cg.wrap(build())
    translated = translated_freely(model, host, make_input, train=has_training_mode(name, host))
    assert_same(translated, host, model, make_input(6, 9))


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM"])
def test_samples_without_padding_give_a_model_that_heeds_it(name):
    """transformers drops a mask that is all ones, unless it is being traced."""

    def unpadded(batch, length):
        return {"input_ids": ids(batch, length), "attention_mask": np.ones((batch, length), np.int64)}

    model = transformer(name)
    translated = cg.translate(model, "torch", unpadded(2, 5), unpadded(3, 6), train=False)
    on_the_left = {key: array[:, ::-1].copy() for key, array in tokens(4, 7).items()}
    for X in (unpadded(4, 7), tokens(4, 7), on_the_left):
        assert_same(translated, "torch", model, X)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("host", hosts_but("torch"))
def test_pretrained_minilm(host):
    from transformers import AutoModel, AutoTokenizer

    def encoded(*texts):
        return dict(AutoTokenizer.from_pretrained(MINILM)(list(texts), padding=True, return_tensors="np"))

    model = cg.wrap(AutoModel.from_pretrained(MINILM))
    samples = encoded("We read about the storm.", "Soup."), encoded("Rain.", "A cold day.", "Why not?")
    translated = cg.translate(model, host, *samples, train=False)
    texts = "Tea.", "The ferry left an hour late, and nobody minded.", "It snowed.", "Who knows?", "No."
    assert_same(translated, host, model, encoded(*texts))


@pytest.mark.needs("transformers")
def test_a_mixture_of_experts():
    from transformers import MixtralConfig, MixtralModel

    torch.manual_seed(0)
    model = cg.wrap(
        MixtralModel(MixtralConfig(**ENCODER, **TEXT, num_key_value_heads=1, num_local_experts=4))
    )
    assert_same(translated_freely(model, "torch", tokens, train=False), "torch", model, tokens(6, 9))
