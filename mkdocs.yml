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
  - Guides:
      - training.md
      - branches.md
      - Embedding:
          - embedding/index.md
          - embedding/torch.md
          - embedding/keras.md
          - embedding/gluon.md
          - embedding/jax.md
          - embedding/thinc.md
          - embedding/derivatives.md
      - translation.md
      - serving.md
      - porting.md
      - checkpoints.md
      - devices.md
      - compiling.md
      - checking.md
      - ops.md
      - isolation.md
      - moving-off-mxnet.md
      - from-thinc.md
      - examples.md
      - plugin-tutorial.md
      - graph.md
  - Reference:
      - sharp-edges.md
      - performance.md
      - checkpoint-format.md
      - config.md
      - command-line.md
      - api.md
      - architecture.md
