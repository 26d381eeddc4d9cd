# These call the tools of the active environment: pip install -e ".[lint]" pre-commit && pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(easydel_like|lib)/.*\.pyi?$
        pass_filenames: false
      - id: lint-imports
        name: import layers
        entry: lint-imports
        language: system
        files: ^(easydel_like|lib)/.*\.pyi?$
        pass_filenames: false
