"""A Keras model as a pure function, which the back end's plugin runs, differentiates and traces."""
