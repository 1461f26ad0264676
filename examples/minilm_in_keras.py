"""Fine-tunes a torch sentence encoder under Keras's `fit`, on batches of varying length."""

import argparse

import keras
import sentences
import tensorflow as tf
from transformers import AutoModel, AutoTokenizer

import crossgrad as cg

INPUTS = ("input_ids", "attention_mask")


def build(encoder):
    tokens = {name: keras.Input((None,), dtype="int64", name=name) for name in INPUTS}
    hidden = cg.embed(encoder, "tensorflow")(tokens)["last_hidden_state"]
    pooled = keras.layers.GlobalAveragePooling1D()(hidden, mask=tokens["attention_mask"])
    return keras.Model(tokens, keras.layers.Dense(len(sentences.TOPICS))(pooled))


def batches(tokenizer, count, seed):
    """Return batches of 16, each padded to its own longest sentence."""

    def generate():
        for index in range(count):
            texts, labels = sentences.generate(16, seed + index)
            tokens = tokenizer(texts, padding=True, return_tensors="np")
            yield {name: tokens[name] for name in INPUTS}, labels

    signature = dict.fromkeys(INPUTS, tf.TensorSpec((None, None), tf.int64)), tf.TensorSpec((None,), tf.int64)
    return tf.data.Dataset.from_generator(generate, output_signature=signature)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    cg.seed(0)
    tokenizer, encoder = AutoTokenizer.from_pretrained(args.model), AutoModel.from_pretrained(args.model)
    first_layer = encoder.encoder.layer[0].output.dense.weight
    before = first_layer.detach().clone()

    model = build(encoder)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(2e-4), loss, metrics=["accuracy"])
    model.fit(batches(tokenizer, args.steps, seed=0), steps_per_epoch=args.steps, shuffle=False)

    _, accuracy = model.evaluate(batches(tokenizer, 4, seed=10_000), steps=4, verbose=0)
    print(f"the torch weights moved by: {(first_layer - before).abs().max():.5f}")
    print(f"test accuracy: {accuracy:.2f}")


if __name__ == "__main__":
    main()
