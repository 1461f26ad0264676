import os

# These tests are for one back end at a time. Those of Keras on TensorFlow are with that plugin.
if os.environ.get("KERAS_BACKEND") not in ("jax", "torch"):
    collect_ignore_glob = ["test_*.py"]
