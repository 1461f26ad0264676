"""A fine-tuning step of all-MiniLM-L6-v2, on 16 texts of 64 tokens, against torch's loop with fused Adam."""

import resource
import subprocess
import sys

from harness import header, installed, race, row, spread

# isort: split
import numpy as np

import crossgrad as cg

NAME = "sentence-transformers/all-MiniLM-L6-v2"
rng = np.random.default_rng(0)
IDS, TARGETS = rng.integers(1000, 20000, (16, 64)), rng.normal(size=(16, 64, 384)).astype("f")


def contender(name):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    encoder = transformers.AutoModel.from_pretrained(NAME).train()
    model, shared = cg.wrap(encoder), cg.Adam(1e-5)
    optimizer = torch.optim.Adam(encoder.parameters(), 1e-5, fused=True)

    def baseline():
        torch.manual_seed(0)
        y = encoder(input_ids=torch.from_numpy(IDS)).last_hidden_state
        Y = y.detach().numpy()
        y.backward(torch.from_numpy(Y - TARGETS))
        optimizer.step()
        optimizer.zero_grad()
        return Y

    def crossgrad():
        torch.manual_seed(0)
        output, backprop = model.begin_update({"input_ids": IDS})
        backprop({"last_hidden_state": output.last_hidden_state - TARGETS})
        model.finish_update(shared)
        return output.last_hidden_state

    return {"baseline": baseline, "crossgrad": crossgrad}[name]


def peak_memory(name):
    return int(subprocess.check_output([sys.executable, __file__, name], stderr=subprocess.DEVNULL))


def main():
    # First, since a new process starts from its parent's peak.
    peaks = [(peak_memory("baseline"), peak_memory("crossgrad")) for _ in range(3)]
    steps = {name: contender(name) for name in ("baseline", "crossgrad")}
    for _ in range(2):
        np.testing.assert_allclose(steps["crossgrad"](), steps["baseline"](), atol=1e-3)
    header()
    row("MiniLM fine-tuning step", race(steps, 15), 1.05)
    ratios = spread([ours / theirs for theirs, ours in peaks])
    megabytes = peaks[0][0] / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"| MiniLM peak memory | {megabytes:,.0f} MiB | {ratios} | 1.05 | |")


if __name__ == "__main__":
    if sys.argv[1:]:
        step = contender(sys.argv[1])
        for _ in range(4):
            step()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    elif installed("transformers"):
        main()
