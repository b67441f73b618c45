site_name: jaxsamp
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Which sampler: index.md
  - Distributions: distributions.md
  - Direct samplers: direct.md
  - Markov chains: chains.md
  - Particle filters: filtering.md
  - Live use: live.md
  - Likelihoods: likelihood.md
  - Gradients: gradients.md
  - Fitting: learning.md
  - Tuning proposals: tuning.md
  - Latent variables: latent.md
  - Posteriors and evidence: posteriors.md
  - Recipes: recipes.md
  - Constraints: constraints.md
  - Failures: failures.md
  - Batches, GPUs and clusters: scaling.md
  - Benchmarks: benchmarks.md
  - All timings: timings.md
  - Architecture: architecture.md
  - API reference: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            inherited_members: true
            filters: ["!^_", "!^(noise|from_noise|marginal_log_prob)$"]
