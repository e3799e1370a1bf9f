site_name: reloom
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      # As on GitHub, so that a link to a heading works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
nav:
  - index.md
  - install.md
  - Guides:
      - guides/fine-tune-in-megatron.md
      - guides/serve-a-run.md
      - guides/resume-elsewhere.md
      - guides/average-a-run.md
      - guides/prepare-the-next-stage.md
      - guides/release-an-adapter.md
      - guides/run-in-llama-cpp.md
      - guides/hand-over-in-rl.md
      - guides/why-checkpoints-differ.md
      - guides/embedding-service.md
      - plugins.md
      - refused.md
  - Reference:
      - cli.md
      - python.md
      - differences.md
      - families.md
      - optimizer.md
      - quantised.md
      - serving.md
      - live.md
      - making.md
      - proving.md
      - large-checkpoints.md
      - safety.md
      - fuse.md
      - expert-choice.md
      - benchmarks.md
      - architecture.md
      - glossary.md
  - Layouts:
      - layouts/hf.md
      - layouts/megatron.md
      - layouts/dcp.md
      - layouts/fsdp-ranks.md
      - layouts/torchtitan.md
      - layouts/maxtext.md
      - layouts/olmo-core.md
      - layouts/peft.md
      - layouts/gguf.md
      - layouts/deepspeed.md
      - layouts/tf-bert.md
      - layouts/libai.md
      - layouts/consolidated.md
      - layouts/paddle.md
