site_name: crossgrad
site_description: Train a model from one deep-learning framework inside a model from another
strict: true

theme:
  name: readthedocs

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, plugins/*]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            # Types are in the signatures, and a hook's arguments need not all be described.
            docstring_options:
              warn_missing_types: false

nav:
  - Start here: index.md
  - install.md
  - Wrap and chain:
      - training.md
      - branches.md
  - Embed:
      - embedding/index.md
      - embedding/torch.md
      - embedding/keras.md
      - embedding/jax.md
      - embedding/gluon.md
      - embedding/thinc.md
      - embedding/derivatives.md
  - Translate:
      - translation.md
      - serving.md
      - porting.md
  - Guides:
      - checkpoints.md
      - devices.md
      - checking.md
      - compiling.md
      - config.md
      - ops.md
      - isolation.md
      - moving-off-mxnet.md
      - from-thinc.md
      - examples.md
  - Frameworks:
      - frameworks/torch.md
      - frameworks/tensorflow.md
      - frameworks/keras.md
      - frameworks/jax.md
      - frameworks/mxnet.md
      - frameworks/thinc.md
      - frameworks/cupy.md
  - Reference:
      - guarantees.md
      - sharp-edges.md
      - performance.md
      - command-line.md
      - checkpoint-format.md
      - api.md
  - Extending crossgrad:
      - plugin-tutorial.md
      - host-tutorial.md
      - conformance.md
      - graph.md
      - plugin-api.md
      - architecture.md
