site_name: numpyro_ino
site_description: Infinitely wide neural operators as NumPyro distributions
strict: true
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/hooks.py]
extra_css: [style.css]

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }

nav:
  - Overview: index.md
  - Tutorials:
      - The course: tutorials/README.md
      - tutorials/01_your_own_model.md
      - tutorials/02_the_prior.md
      - tutorials/03_one_call.md
      - tutorials/04_choosing_a_prior.md
      - tutorials/05_darcy_flow.md
      - tutorials/06_meshes.md
      - tutorials/07_steps_and_rollouts.md
      - tutorials/08_signals_in_time.md
      - tutorials/09_measured_data.md
      - tutorials/10_hierarchical_model.md
      - tutorials/11_repeated_visits.md
      - tutorials/12_inverse_problem.md
      - tutorials/13_calibrating_a_simulator.md
      - tutorials/14_active_learning.md
      - tutorials/15_gradient_descent.md
  - Manual:
      - starting.md
      - fit.md
      - models.md
      - error_bars.md
      - data.md
      - kernels.md
      - solvers.md
      - benchmarks.md
      - reference.md
      - architecture.md
      - CHANGELOG.md
