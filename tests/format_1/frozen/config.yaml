# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  fast_dev_run: false
  max_steps: 8
  overfit_batches: 0.0
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: false
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
model:
  image:
    width: 8
    depth: 1
    heads: 2
    mlp_ratio: 2
    standardise: false
    pretrained: image_encoder
    feature_dropout: 0.2
    kind: vit
    patch_size: 8
    stem: []
    pooling: mean
    average_mirror: false
  text:
    width: 8
    depth: 1
    heads: 2
    mlp_ratio: 1
    standardise: false
    pretrained: text_encoder
    feature_dropout: 0.1
    causal: false
    pooling: mean
    context_length: 32
    min_word_count: 1
    word_dropout: 0.0
  embed_dim: 8
  temperature: 0.06
  learn_temperature: false
  lr: 0.001
  optimizer:
    weight_decay: 0.2
    warmup: 0.05
    decay: linear
    word_lr_scale: 1.0
    muon_weight_decay: 0.3
    text_muon_share: 1.0
  compile: false
data:
  source: shapes
  image_size: 56
  batch_size: 64
  captions_per_image: 2
  flatten_captions: false
  augment:
    flip: false
    min_crop: 1.0
    jitter: 0.0
    mixup: 1.0
    resolutions:
    - 1.0
  skip_bad: false
validations: 4
pictures: false
