project:
  type: website

filters: [links.lua]

format:
  html:
    theme: cosmo
    toc: true
    css: site.css
    grid:
      body-width: 900px
    html-math-method: mathml

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - text: ltmed
        href: index.ipynb
      - section: Tutorials
        contents:
          - tutorials/compare.ipynb
          - tutorials/why.ipynb
          - tutorials/decoupled.ipynb
          - tutorials/report.ipynb
          - tutorials/own_data.ipynb
          - tutorials/multi_label.ipynb
          - tutorials/deploy.ipynb
          - tutorials/own_learner.ipynb
          - tutorials/own_method.ipynb
          - tutorials/scale.ipynb
      - section: Methods
        contents:
          - tutorials/choosing.ipynb
          - api/methods/registry.ipynb
          - names.ipynb
          - api/methods/compose.ipynb
          - section: auto and foundation models
            contents:
              - api/methods/recommended.ipynb
              - api/models/mirrored.ipynb
              - api/models/adapters.ipynb
              - api/methods/frozen.ipynb
          - section: Sampling
            contents:
              - api/samplers.ipynb
              - api/scheduled_samplers.ipynb
              - api/schemes/balms.ipynb
          - section: Losses
            contents:
              - api/losses/cross_entropy.ipynb
              - api/losses/weights.ipynb
              - api/losses/focal.ipynb
              - api/losses/class_balanced.ipynb
              - api/losses/balanced_softmax.ipynb
              - api/losses/priors.ipynb
              - api/losses/ldam.ipynb
              - api/losses/equalisation.ipynb
              - api/losses/influence.ipynb
              - api/losses/geometry.ipynb
              - api/losses/smoothing.ipynb
              - api/losses/gcl.ipynb
              - api/losses/multi_label.ipynb
          - section: Mixing and optimisation
            contents:
              - api/mixing.ipynb
              - api/other_mixing.ipynb
              - api/randaugment.ipynb
              - api/steps.ipynb
          - section: Heads and later stages
            contents:
              - api/models/crt.ipynb
              - api/models/lws.ipynb
              - api/models/tau_norm.ipynb
              - api/models/ncm.ipynb
              - api/models/knn.ipynb
              - api/models/disalign.ipynb
              - api/models/post_hoc.ipynb
              - api/models/tde.ipynb
          - section: Several branches
            contents:
              - api/schemes/two_branch.ipynb
              - api/schemes/ride.ipynb
              - api/schemes/sade.ipynb
              - api/schemes/specialists.ipynb
              - api/schemes/bagging.ipynb
              - api/schemes/elf.ipynb
              - api/models/dragon.ipynb
          - section: From head to tail
            contents:
              - api/schemes/oltr.ipynb
              - api/schemes/gistnet.ipynb
              - api/schemes/rsg.ipynb
              - api/schemes/m2m.ipynb
              - api/schemes/metasaug.ipynb
              - api/schemes/activation_maps.ipynb
              - api/schemes/cyclegan.ipynb
              - api/schemes/self_training.ipynb
          - section: Distillation and contrast
            contents:
              - api/schemes/distillation.ipynb
              - api/schemes/hkgl.ipynb
              - api/schemes/contrastive.ipynb
              - api/schemes/supervised_contrastive.ipynb
      - section: Benchmark
        contents:
          - benchmark/overview.ipynb
          - benchmark/rankings.ipynb
          - benchmark/auto.ipynb
          - benchmark/ablations.ipynb
          - benchmark/classifiers.ipynb
          - benchmark/reliability.ipynb
      - trust.ipynb
      - speed.ipynb
      - section: Reference
        contents:
          - api/workflow.ipynb
          - api/cli.ipynb
          - api/options.ipynb
          - api/presets.ipynb
          - api/recipe.ipynb
          - api/methods/one_stage.ipynb
          - api/methods/two_stage.ipynb
          - api/methods/with_schemes.ipynb
          - section: Data
            contents: api/data/*.ipynb
          - section: Label tables
            contents: api/data/tables/*.ipynb
          - section: Catalogue
            contents: api/data/catalogue/*.ipynb
          - section: Parts
            contents:
              - api/augment.ipynb
              - api/losses/objective.ipynb
              - api/losses/loss_func.ipynb
              - api/optimizers.ipynb
              - api/schemes/base.ipynb
              - api/models/backbones.ipynb
              - api/models/hub.ipynb
              - api/models/branches.ipynb
              - api/models/heads.ipynb
              - api/models/layers.ipynb
              - api/models/layout.ipynb
              - api/models/network.ipynb
              - api/models/shortcuts.ipynb
          - section: Callbacks
            contents: api/callbacks/*.ipynb
          - section: Training
            contents: api/train/*.ipynb
          - section: Studies
            contents: api/study/*.ipynb
          - section: Evaluation
            contents: api/evaluate/*.ipynb
          - section: Reports
            contents: api/report/*.ipynb
          - section: Deployment
            contents: api/deploy/*.ipynb
          - api/targets.ipynb
          - api/errors.ipynb
          - api/files.ipynb
          - api/start_method.ipynb
          - api/toy.ipynb
          - api/toy_images.ipynb
          - api/package.ipynb

metadata-files: [nbdev.yml]
