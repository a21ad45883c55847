# Every source of randomness and state that a real recipe has, in a model that steps in milliseconds.
seed_everything: 3
pictures: false
validations: 3
data:
  image_size: 16
  batch_size: 12
  captions_per_image: 2
  augment: {flip: true, min_crop: 0.5, jitter: 0.2, mixup: 0.5, resolutions: [0.5, 1.0]}
model:
  image: {patch_size: 2, stem: [8], width: 16, depth: 1, heads: 2, mlp_ratio: 1, pooling: max}
  text: {width: 16, depth: 1, heads: 2, mlp_ratio: 1, pooling: mean, context_length: 12, word_dropout: 0.2}
  embed_dim: 16
  lr: 0.003
  optimizer: {muon_lr_scale: 5}
trainer:
  accelerator: cpu
  max_steps: 22
  log_every_n_steps: 1
