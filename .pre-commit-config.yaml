# The hook uses the project's own environment, so it runs the versions that CI does.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, toml, markdown]
