# Install with `./run pre-commit install`. The hooks use the project's environment, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ./run ruff check --fix --force-exclude
        language: unsupported
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ./run ruff format --force-exclude
        language: unsupported
        types: [python]
        require_serial: true
      - id: import-linter
        name: import layers
        entry: ./run lint-imports
        language: unsupported
        files: '\.py$|^pyproject\.toml$'
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: ./run mypy
        language: unsupported
        files: '\.py$|^pyproject\.toml$'
        pass_filenames: false
