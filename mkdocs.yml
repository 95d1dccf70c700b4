site_name: factorlens
site_description: Has an in-context learner inferred the hidden variable, where is it kept, and is it used?
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Overview: index.md
  - tasks.md
  - built-in-tasks.md
  - genes.md
  - hidden-factor.md
  - models.md
  - training.md
  - audit.md
  - calibration.md
  - analyses.md
  - interventions.md
  - other-models.md
  - scores.md
  - construction.md
  - experiments.md
  - files.md
  - results.md
  - mittal.md
  - fu.md
  - api.md
markdown_extensions:
  - pymdownx.highlight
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
