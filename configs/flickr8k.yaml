# Our best Flickr8k model from scratch. docs/results.md has its time and its ablations.
seed_everything: 0
validations: 6
data:
  source: jxie/flickr8k  # or --data.source path/to/flickr8k
  image_size: 144
  batch_size: 128
  captions_per_image: 5
  augment:  # the model soon overfits 6,000 images
    flip: true
    min_crop: 0.3
    jitter: 0.2
    mixup: 0.7
    resolutions: [0.444, 0.444, 0.667, 0.667, 0.778]  # 64, 96, 112 px: crops magnify, so less than the full size
model:
  image:
    patch_size: 4
    stem: [48, 96]
    width: 192
    depth: 2
    heads: 6
    mlp_ratio: 1
    pooling: mean
    standardise: true
    average_mirror: true
  text:
    width: 128
    depth: 2
    heads: 4
    mlp_ratio: 1
    pooling: mean
    standardise: true
    stemmer: english
    min_word_count: 3
    word_dropout: 0.2
  embed_dim: 256
  temperature: 0.12
  learn_temperature: false
  refit: true  # post-hoc CCA projection
  lr: 0.002
  optimizer:
    warmup: 0.03
    decay: linear
    word_lr_scale: 50
    muon_lr_scale: 5
    muon_weight_decay: 0.5
    text_muon_share: 0.3
trainer:
  max_steps: 2700
