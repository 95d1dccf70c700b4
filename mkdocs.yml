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
      - tutorials/circuit.md
      - tutorials/formation.md
      - tutorials/das-on-alchemy.md
      - tutorials/components.md
      - tutorials/changing-algorithm.md
      - tutorials/constructed.md
      - tutorials/belief-geometry.md
      - tutorials/own-task.md
      - tutorials/own-model.md
      - tutorials/language-model.md
      - tutorials/sweeps.md
  - How-to guides:
      - language-models.md
      - text-classification.md
      - vectors.md
      - other-models.md
      - algorithms.md
      - training.md
      - over-training.md
      - gpu.md
      - experiments.md
      - publishing.md
      - genes.md
      - other-tools.md
      - contributing.md
  - Reference:
      - Tasks:
          - Episodes and latents: tasks.md
          - gallery.md
          - built-in-tasks.md
          - hidden-factor.md
          - sequences.md
          - bursty-classification.md
      - Models:
          - Architectures: models.md
          - hooks.md
          - shipped-models.md
          - construction.md
      - Analyses:
          - audit.md
          - mechanisms.md
          - circuits.md
          - Evaluate, probe and DAS: analyses.md
          - interventions.md
          - scores.md
          - intervals.md
      - files.md
      - glossary.md
      - API: api.md
      - changelog.md
  - Results:
      - results.md
      - calibration.md
      - speed.md
      - mittal.md
      - fu.md
      - transitions.md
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
