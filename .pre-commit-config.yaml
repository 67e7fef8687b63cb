# The same tools and versions as CI, from the environment that ./run finds or builds.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: ./run lint
        language: system
        types: [python]
        pass_filenames: false
      - id: no-weights
        name: checkpoints belong in runs/, or tiny ones in tests/fixtures/
        entry: take it out of the commit
        language: fail
        files: \.(pt|pth|safetensors)$
        exclude: ^tests/fixtures/
