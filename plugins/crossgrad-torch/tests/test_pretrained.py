"""Folders that transformers wrote load as its `from_pretrained` loads them."""

import json

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import crossgrad as cg

pytestmark = [
    pytest.mark.needs("transformers"),
    pytest.mark.filterwarnings("error::crossgrad.CrossgradWarning"),
]

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = SIZES | {"vocab_size": 20, "max_position_embeddings": 8}
CONFIGS = {
    "Bert": TEXT,
    "GPT2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 20, "n_positions": 8},
    "T5": {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2, "vocab_size": 20},
    "ViT": SIZES | {"image_size": 4, "patch_size": 2},  # its files keep the names of older releases
    "Mixtral": TEXT | {"num_key_value_heads": 1, "num_local_experts": 11},  # the model stacks its experts
}


def build(name, seed):
    """Return a small model in which no two weights are alike."""
    import transformers

    kind = getattr(transformers, name)
    family = next(family for family in CONFIGS if name.startswith(family))
    torch.manual_seed(seed)
    model = kind(kind.config_class(**CONFIGS[family]))
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    return model


def as_torch_files(folder):
    """Rewrite a folder as transformers wrote it before safetensors."""
    for file in list(folder.glob("*.safetensors")):
        torch.save(safetensors.torch.load_file(file), folder / f"pytorch_{file.stem}.bin")
        file.unlink()
    for index in list(folder.glob("*.index.json")):
        parsed = json.loads(index.read_text())
        shards = parsed["weight_map"]
        parsed["weight_map"] = {
            key: f"pytorch_{shards[key].removesuffix('safetensors')}bin" for key in shards
        }
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(parsed))
        index.unlink()


def edit(folder, change):
    file = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file, {"format": "pt"})


def assert_loads_as_from_pretrained(name, folder, path=None):
    model = cg.wrap(build(name, seed=2)).from_disk(path or folder).native
    expected = type(model).from_pretrained(folder, dtype=torch.float32)
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    return model


@pytest.mark.parametrize("files", ["safetensors", "bin"])
@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
@pytest.mark.parametrize(
    "name",
    [
        "BertForMaskedLM",
        "GPT2LMHeadModel",
        "T5ForConditionalGeneration",
        "ViTForImageClassification",
        "MixtralForCausalLM",
    ],
)
def test_a_saved_folder_in_half_precision(name, shard_size, files, tmp_path):
    saved = build(name, seed=1).bfloat16()
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    if files == "bin":
        as_torch_files(tmp_path)
    assert bool(list(tmp_path.glob("*.index.json"))) == (shard_size == "1KB")
    loaded = assert_loads_as_from_pretrained(name, tmp_path)
    assert_close(loaded.state_dict(), saved.float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("names", [("GPT2Model", "GPT2LMHeadModel"), ("GPT2LMHeadModel", "GPT2Model")])
def test_the_base_models_prefix_is_added_or_removed(names, tmp_path):
    build(names[0], seed=1).save_pretrained(tmp_path)
    assert_loads_as_from_pretrained(names[1], tmp_path)
    assert_loads_as_from_pretrained(names[1], tmp_path, tmp_path / "model.safetensors")


def test_legacy_names_and_buffers(tmp_path):
    def as_of_old(tensors):
        renamed = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        }
        return renamed | {"bert.embeddings.position_ids": torch.arange(8)[None]}

    build("BertForMaskedLM", seed=1).save_pretrained(tmp_path)
    edit(tmp_path, as_of_old)
    model = assert_loads_as_from_pretrained("BertForMaskedLM", tmp_path)
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight


def test_a_new_head_needs_strict_false_and_keeps_its_own_weights(tmp_path):
    saved = build("BertForPreTraining", seed=1)
    saved.save_pretrained(tmp_path)
    model, untouched = (build("BertForSequenceClassification", seed=2) for _ in range(2))
    with pytest.raises(cg.CheckpointError, match="strict=False"):
        cg.wrap(model).from_disk(tmp_path)
    assert_close(model.state_dict(), untouched.state_dict())
    with pytest.warns(cg.CrossgradWarning, match=r"missing from the file: 'classifier\.weight'"):
        cg.wrap(model).from_disk(tmp_path, strict=False)
    assert_close(model.bert.state_dict(), saved.bert.state_dict())
    assert_close(model.classifier.state_dict(), untouched.classifier.state_dict())


def test_two_tensors_for_one_weight_are_refused(tmp_path):
    build("GPT2Model", seed=1).save_pretrained(tmp_path)
    edit(tmp_path, lambda tensors: tensors | {"transformer.ln_f.bias": torch.ones(8)})
    with pytest.raises(cg.CheckpointError, match=r"both stand for 'ln_f\.bias'"):
        cg.wrap(build("GPT2Model", seed=2)).from_disk(tmp_path)


def test_a_missing_expert_is_refused_and_changes_nothing(tmp_path):
    build("MixtralForCausalLM", seed=1).save_pretrained(tmp_path)
    edit(tmp_path, lambda tensors: {name: tensors[name] for name in tensors if "experts.3.w1" not in name})
    model = build("MixtralForCausalLM", seed=2)
    with pytest.raises(cg.CheckpointError, match="gate_up_proj"):
        cg.wrap(model).from_disk(tmp_path)
    assert_close(model.state_dict(), build("MixtralForCausalLM", seed=2).state_dict())


@pytest.mark.parametrize("name", ["ViTModel", "MixtralForCausalLM"])
def test_a_models_own_state_dict_still_loads(name, tmp_path):
    saved = build(name, seed=1).state_dict()
    torch.save(saved, tmp_path / "pytorch_model.bin")
    torch.save({f"module.{key}": tensor for key, tensor in saved.items()}, tmp_path / "parallel.pt")
    for path in (tmp_path, tmp_path / "pytorch_model.bin", tmp_path / "parallel.pt"):
        assert_close(cg.wrap(build(name, seed=2)).from_disk(path).native.state_dict(), saved)


def test_a_transformers_without_its_rules_is_named(tmp_path, monkeypatch):
    model = build("GPT2Model", seed=1)
    model.save_pretrained(tmp_path)
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.raises(cg.NotSupportedError, match="rename_source_key"):
        cg.wrap(model).from_disk(tmp_path)
