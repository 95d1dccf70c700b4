site_name: factorlens
site_description: Has an in-context learner inferred the hidden variable, where is it kept, and is it used?
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.tabs, navigation.sections, navigation.footer, toc.integrate]
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Tutorials:
      - Overview: index.md
      - concepts.md
      - tutorials/first-audit.md
      - tutorials/implicit-and-explicit.md
      - tutorials/das-on-alchemy.md
      - tutorials/components.md
      - tutorials/changing-algorithm.md
      - tutorials/constructed.md
      - tutorials/belief-geometry.md
      - tutorials/own-task.md
      - tutorials/own-model.md
      - tutorials/language-model.md
      - tutorials/sweeps.md
  - Reference:
      - Tasks:
          - Episodes and latents: tasks.md
          - gallery.md
          - built-in-tasks.md
          - genes.md
          - hidden-factor.md
          - sequences.md
          - bursty-classification.md
      - Models:
          - Architectures: models.md
          - hooks.md
          - shipped-models.md
          - construction.md
          - other-models.md
          - language-models.md
          - training.md
          - gpu.md
      - Analyses:
          - audit.md
          - mechanisms.md
          - Evaluate, probe and DAS: analyses.md
          - algorithms.md
          - interventions.md
          - vectors.md
          - scores.md
          - intervals.md
      - Runs and files:
          - experiments.md
          - files.md
          - upgrading.md
      - glossary.md
      - other-tools.md
  - API: api.md
  - Results:
      - results.md
      - calibration.md
      - speed.md
      - mittal.md
      - fu.md
      - transitions.md
  - contributing.md
markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            heading_level: 3
            filters: ["!^_"]
