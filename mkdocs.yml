site_name: easydel-like
site_dir: build/site
use_directory_urls: false  # so that the site also reads from a disk
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another host
hooks: [scripts/mkdocs_hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., lib]
          options:
            preload_modules: [easydel_core]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            extensions: [scripts/mkdocs_hooks.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # it cannot see the fields of Flax's dataclasses

nav:
  - index.md
  - Start:
      - start/tutorial.md
      - start/choosing.md
      - start/axolotl.md
      - start/trl.md
      - start/easydel.md
      - start/troubleshooting.md
  - Guides:
      - guides/data.md
      - guides/images.md
      - guides/training.md
      - guides/adapters.md
      - guides/preferences.md
      - guides/grpo.md
      - guides/tools.md
      - guides/generation.md
      - guides/sweeps.md
      - guides/checkpoints.md
      - guides/reporting.md
      - guides/serving.md
      - guides/sharding.md
      - guides/pods.md
      - guides/check.md
      - guides/performance.md
      - guides/learner.md
      - guides/objectives.md
      - guides/adding-a-family.md
      - guides/flax.md
  - Reference:
      - reference/configuration.md
      - reference/commands.md
      - reference/api.md
      - reference/models.md
      - reference/formats.md
  - Internals:
      - internals/architecture.md
      - internals/contributing.md
