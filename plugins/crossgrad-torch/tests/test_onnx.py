"""The table's operations after export to ONNX, in onnxruntime."""

import pytest
import torch

from crossgrad.testing.tables import CASES, TableConformance

pytestmark = [
    pytest.mark.needs("onnxscript", "onnxruntime"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

# ONNX has no such operators. It also lacks many for 8-bit integers, and rounds extreme values in its own way.
UNCONVERTIBLE = ("erfinv", "lgamma", "digamma")
ORDINARY = [
    case
    for case in CASES
    if not (case.operation in UNCONVERTIBLE or case.name.endswith("-integers") or case.is_extreme)
]


class Table(TableConformance):
    framework = "torch"


class Trials(torch.nn.Module):
    """Runs many cases at once, since most of an export's time does not depend on its size."""

    def __init__(self, cases):
        super().__init__()
        self.trials = [Table().trial(case) for case in cases]

    def forward(self, operands):
        return [trial(*arrays) for trial, arrays in zip(self.trials, operands, strict=True)]


@pytest.mark.slow
def test_ordinary_values_survive_the_export():
    module = Trials(ORDINARY).eval()
    operands = [[torch.tensor(x) for x in trial.operands] for trial in module.trials]
    outputs = iter(torch.onnx.export(module, (operands,), verbose=False)(operands))
    for trial in module.trials:
        trial.check_outputs([next(outputs) for _ in trial.graph.outputs])
