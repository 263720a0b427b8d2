site_name: Tilery
site_description: A tensor kernel compiler in pure Python
site_dir: build/manual
use_directory_urls: false # so that the built pages can be read from the disk

theme:
  name: readthedocs
  highlightjs: false # Pygments does it, with nothing to download.
extra_css: [site/manual.css]
markdown_extensions:
  - codehilite: { guess_lang: false, noclasses: true }
  - toc: { permalink: true }
hooks: [docs/site/hooks.py]
exclude_docs: /site/hooks.py
not_in_nav: /repository/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Getting started: [first-kernel.md, examples.md, ops.md, porting.md]
  - Reference: [language.md, threads.md, data.md, schedules.md, calling.md, cli.md]
  - Sparse tensors: [sparse.md]
  - Targets: [targets.md, devices.md, cuda.md, hopper.md, portable-gpus.md, webgpu.md]
  - Tuning and the cache: [tuning.md, profiling.md, cache.md]
  - Debugging: [debugging.md, editing.md, simulator.md, hopper-bugs.md]
  - Shipping a kernel: [export.md, pytorch.md]
  - Performance: [performance.md, sparse-performance.md, gpu-performance.md]
  - Architecture: [architecture.md, gpu-compiler.md, sparse-compiler.md, extending.md, testing.md]
  - Limits and compatibility: [limits.md, compatibility.md]
