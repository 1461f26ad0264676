import torch
from support.host_kits import TorchAutodiff, UserKit

from crossgrad.testing import HostConformance


class TestTorchHost(TorchAutodiff, UserKit, HostConformance):
    framework = "torch"
    lacks = ("pure_calls",)

    def predict(self, layer, /, *args, **kwargs):
        with torch.no_grad():
            return layer.eval()(*args, **kwargs)

    def call(self, layer, X, train):
        return layer.train(train)(X)

    def weights(self, layer):
        return dict(layer.named_parameters())

    def variables(self, layer):
        return dict([*layer.named_parameters(), *layer.named_buffers()])

    def assign(self, layer, name, value):
        self.variables(layer)[name].data.copy_(value)

    def seed(self, value):
        torch.manual_seed(value)
