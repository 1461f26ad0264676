"""Training checkpoints, as people write them with `torch.save`."""

import argparse

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import crossgrad as cg


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))


def trained_adam(module):
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


LAYOUTS = {
    "tutorial": lambda own: {
        "epoch": 3,
        "model_state_dict": own,
        "optimizer_state_dict": trained_adam(network()),
        "loss": torch.tensor(0.5),
    },
    "any key": lambda own: {"net": own, "args": {"lr": 0.1}, "callbacks": {}},
    "nested": lambda own: {"state": {"step": 1, "weights": own}},
    "data parallel": lambda own: {"state_dict": prefixed("module.", own)},
    "compiled": lambda own: {"model": prefixed("_orig_mod.", own)},
    "beside an average": lambda own: {"ema": network().state_dict(), "model": own},
    "beside another model": lambda own: {"model": network(5).state_dict(), "critic": own},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found_in_a_training_checkpoint(layout, tmp_path):
    saved = network()
    trained_adam(saved)
    torch.save(LAYOUTS[layout](saved.state_dict()), tmp_path / "last.ckpt")
    assert_close(cg.wrap(network()).from_disk(tmp_path / "last.ckpt").native.state_dict(), saved.state_dict())


def test_two_state_dicts_that_fit_equally_are_refused(tmp_path):
    torch.save({"teacher": network().state_dict(), "student": network().state_dict()}, tmp_path / "both.pt")
    with pytest.raises(cg.CheckpointError, match=r"several state_dicts, \['teacher', 'student'\]"):
        cg.wrap(network()).from_disk(tmp_path / "both.pt")


def test_a_checkpoint_that_contains_itself_is_refused(tmp_path):
    endless = {"epoch": 1}
    endless["again"] = endless
    torch.save(endless, tmp_path / "endless.pt")
    with pytest.raises(cg.CheckpointError):
        cg.wrap(network()).from_disk(tmp_path / "endless.pt")


def test_other_objects_are_refused_with_advice_that_works(tmp_path):
    saved, path = network().state_dict(), tmp_path / "last.pt"
    torch.save({"model": saved, "args": argparse.Namespace(lr=0.1)}, path)
    with pytest.raises(cg.CheckpointError, match="safe_globals"):
        cg.wrap(network()).from_disk(path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_close(cg.wrap(network()).from_disk(path).native.state_dict(), saved)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_folders_pickle_runs_no_code(tmp_path):
    checkpoint = {"model": network().state_dict(), "args": Touches(tmp_path / "ran")}
    torch.save(checkpoint, tmp_path / "pytorch_model.bin")
    with pytest.raises(cg.CheckpointError, match="would run code"):
        cg.wrap(network()).from_disk(tmp_path)
    assert not (tmp_path / "ran").exists()
