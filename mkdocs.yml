site_name: clustercal
# Pages then open straight from site/, with no server and no network.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Tutorial: index.md
  - Tasks:
      - your_survey.md
      - gas.md
      - probes.md
      - running.md
      - report.md
      - mocks.md
      - python.md
  - Method:
      - background.md
      - model.md
      - joint.md
      - results.md
      - performance.md
      - glossary.md
  - Reference:
      - commands.md
      - reference.md
      - measurement_config.md
      - mock_config.md
      - forecast_config.md
      - python_reference.md
      - file_formats.md
      - architecture.md
