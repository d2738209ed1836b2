site_name: mpstrain
site_dir: dist/site
strict: true
# The site then also works when it is opened from a folder.
use_directory_urls: false
hooks: [tests/docs/hooks.py]
exclude_docs: /examples/
not_in_nav: /checkout/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [site.css]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings then have the same anchors as on GitHub, in Chinese too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
nav:
  - index.md
  - Tutorials:
      - tutorials/walk.md
      - tutorials/own-robot.md
      - tutorials/cluster.md
      - coming-from.md
  - Training:
      - trainer.md
      - tasks.md
      - robots.md
      - deploy.md
      - own-task.md
      - simulators.md
      - mps.md
      - members.md
  - On a cluster:
      - plugin.md
      - evidence.md
      - production.md
      - production.zh.md
      - allocation.md
      - monitoring.md
      - security.md
  - Reference:
      - commands.md
      - python.md
      - keys.md
      - resource.md
      - chart.md
      - algorithms.md
      - troubleshooting.md
      - glossary.md
  - The project:
      - performance.md
      - verification.md
      - checkout/CHANGELOG.md
      - architecture.md
      - adr/0001-fail-closed.md
      - contributing.md
