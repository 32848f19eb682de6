site_name: celery_wheel
site_description: A distributed, punctual replacement for Celery beat.
# Pages link to each other by file name, so that site/ can be read without a server.
use_directory_urls: false
exclude_docs: /site_hooks/
hooks: [docs/site_hooks/reference.py, docs/site_hooks/outside_pages.py]
watch: [celery_wheel, README.md, CHANGELOG.md]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The site loads nothing from other hosts. This theme brings its fonts, and Pygments stands in for highlight.js.
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [manual.css]

markdown_extensions:
  - attr_list
  - def_list
  - mkdocs-click
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_", "!^(from_row|of|read_us|apply|facts)$"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - quickstart.md
      - switching.md
      - differences.md
  - How to schedule:
      - schedules.md
      - calendars.md
      - files.md
      - delays.md
      - testing.md
  - How to run tasks:
      - runs.md
      - pools.md
      - limits.md
      - tenants.md
      - workflows.md
      - http.md
  - How to integrate:
      - django.md
      - flask.md
      - async.md
      - flower.md
  - How to operate:
      - production.md
      - cluster.md
      - databases.md
      - brokers.md
      - bursts.md
  - How to keep watch:
      - alerts.md
      - health.md
      - metrics.md
      - troubleshooting.md
  - Reference:
      - glossary.md
      - settings.md
      - cli.md
      - api.md
      - rest.md
      - versions.md
      - CHANGELOG.md
  - Background:
      - guarantees.md
      - benchmarks.md
      - architecture.md
      - development.md
