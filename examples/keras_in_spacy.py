"""A spaCy text classifier with a Keras 3 layer inside, trained, saved and reloaded by spaCy."""

import argparse
import tempfile

import keras
import sentences
import spacy
from spacy.ml.models import build_hash_embed_cnn_tok2vec
from spacy.training import Example
from thinc.api import Softmax, chain, list2ragged, reduce_max
from tqdm import tqdm

import crossgrad as cg


# A process that loads the pipeline must have run this registration too.
@spacy.registry.architectures("KerasTextCat.v1")
def build(width: int):
    tok2vec = build_hash_embed_cnn_tok2vec(
        width=width, depth=1, embed_size=500, window_size=1, maxout_pieces=2, subword_features=False,
        pretrained_vectors=False,
    )  # fmt: skip
    layers = [keras.Input((width,)), keras.layers.Dense(width, "gelu"), keras.layers.Dropout(0.1)]
    output = Softmax(nI=width)
    model = chain(tok2vec, list2ragged(), reduce_max(), cg.embed(keras.Sequential(layers), "thinc"), output)
    model.set_ref("output_layer", output)
    model.attrs["multi_label"] = False
    return model


def examples(nlp, count, seed):
    for text, label in zip(*sentences.generate(count, seed), strict=True):
        cats = {topic: index == label for index, topic in enumerate(sentences.TOPICS)}
        yield Example.from_dict(nlp.make_doc(text), {"cats": cats})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    cg.seed(0)
    nlp = spacy.blank("en")
    nlp.add_pipe("textcat", config={"model": {"@architectures": "KerasTextCat.v1", "width": 32}})
    optimizer = nlp.initialize(lambda: examples(nlp, 32, seed=0))
    optimizer.learn_rate = 5e-3
    for step in tqdm(range(args.steps), "training"):
        nlp.update(list(examples(nlp, 32, step)), sgd=optimizer)

    with tempfile.TemporaryDirectory() as folder:
        nlp.to_disk(folder)
        reloaded = spacy.load(folder)
    texts, labels = sentences.generate(200, seed=10_000)
    before, after = (
        pipeline.get_pipe("textcat").predict(list(map(nlp.make_doc, texts))) for pipeline in (nlp, reloaded)
    )
    print(f"the reloaded pipeline differs by: {abs(before - after).max():.6f}")
    print(f"test accuracy: {(after.argmax(axis=1) == labels).mean():.2f}")


if __name__ == "__main__":
    main()
