# The site that `make docs` builds with Zensical, from the pages that .ci/site_pages.py gathers.
site_name: puffer-ext
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # so that it can be read from a folder, with no server

theme:
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # it reads the source, and so needs neither torch nor PufferLib
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            members: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}

nav:
  - puffer-ext: index.md
  - Getting started:
      - install.md
      - tutorial-atari.md
      - tutorial-native.md
      - tutorial-demonstrations.md
      - probe.md
      - migration.md
  - Frameworks: [sb3.md, any-loop.md, episodes.md, torchrl.md]
  - PufferLib: [pufferlib.md, checkpoints.md, distributed.md]
  - Storage: [methods.md, arrays.md, memory.md, gpu.md, files.md]
  - Look-up:
      - reference.md
      - performance.md
      - format.md
      - compatibility.md
      - CHANGELOG.md
      - architecture.md
      - contributing.md
