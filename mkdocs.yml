# scripts/site.sh gathers the pages and the public headers under build/site-source.
site_name: mpx
docs_dir: build/site-source/pages
site_dir: build/site
use_directory_urls: false
validation:
  anchors: warn
not_in_nav: /api/*

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_"]
  - mkdoxy:
      projects:
        api:
          src-dirs: build/site-source/include
          full-doc: true
          doxy-cfg:
            RECURSIVE: true
            EXTRACT_ALL: true
            EXCLUDE_SYMBOLS: "mpx::detail"
            MACRO_EXPANSION: true
            EXPAND_ONLY_PREDEF: true
            PREDEFINED: "MPX_EXPORT= MPX_API="
            JAVADOC_AUTOBRIEF: true
            STRIP_FROM_PATH: build/site-source/include

nav:
  - Home: README.md
  - Start:
      - docs/start/install.md
      - docs/start/python.md
      - docs/start/cpp.md
      - docs/start/c.md
      - docs/upgrading.md
  - Guides:
      - docs/guides/trainer.md
      - docs/guides/memory.md
      - docs/guides/reproduce.md
      - docs/guides/hosts.md
      - docs/guides/cluster.md
      - docs/guides/stall.md
      - docs/guides/gpu.md
  - Reference:
      - docs/reference/collectives.md
      - docs/reference/optimizer.md
      - docs/reference/pytorch.md
      - docs/reference/checkpoints.md
      - docs/reference/numerics.md
      - docs/reference/traffic.md
      - docs/reference/environment.md
      - docs/reference/bench.md
      - docs/reference/compatibility.md
      - docs/performance.md
  - API:
      - Python: docs/reference/python.md
      - C++: api/namespacempx.md
      - C:
          - General rules: api/mpx_8h.md
          - Types and errors: api/mpx__types_8h.md
          - Collectives: api/mpx__comm_8h.md
          - MPI: api/mpx__mpi_8h.md
          - Loss scaler: api/mpx__scaler_8h.md
          - Optimizer: api/mpx__optim_8h.md
          - Diagnostics: api/mpx__diagnostics_8h.md
      - All headers: api/files.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
