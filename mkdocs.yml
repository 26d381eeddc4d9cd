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
      - tutorial.md
      - choosing.md
      - axolotl.md
      - trl.md
      - easydel.md
      - troubleshooting.md
  - Guides:
      - data.md
      - training.md
      - adapters.md
      - preferences.md
      - grpo.md
      - generation.md
      - checkpoints.md
      - reporting.md
      - serving.md
      - sharding.md
      - pods.md
      - check.md
      - performance.md
      - objectives.md
      - adding-a-family.md
      - flax.md
  - Reference:
      - configuration.md
      - commands.md
      - api.md
      - models.md
      - formats.md
  - Internals:
      - architecture.md
      - contributing.md
