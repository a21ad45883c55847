# Beats the best public result from scratch in a few passes: the headline recipe, with a small model and little regularization.
seed_everything: 0
validations: 1
pictures: false
data:
  source: jxie/flickr8k  # or --data.source path/to/flickr8k
  image_size: 64
  batch_size: 128
  captions_per_image: 5
  augment: {flip: true}
model:
  image:
    patch_size: 4
    stem: [32, 64]
    width: 128
    depth: 1
    heads: 4
    mlp_ratio: 1
    pooling: mean
    standardise: true
    average_mirror: true
  text:
    width: 64
    depth: 1
    heads: 2
    mlp_ratio: 1
    pooling: mean
    standardise: true
    stemmer: english
    min_word_count: 3
  embed_dim: 128
  temperature: 0.12
  learn_temperature: false
  refit: true  # post-hoc CCA projection
  lr: 0.003
  optimizer: {decay: linear, word_lr_scale: 30, muon_lr_scale: 5}
trainer:
  max_steps: 184
