# A start for your own captioned images, from a few hundred to 100,000: clipmini fit --data.source PATH
# It never pairs a caption with a cropped or flipped image, since a caption may count things or say where they are.
seed_everything: 0
validations: 8
data:
  image_size: 112
  batch_size: 64
  captions_per_image: 5
  augment: {shrink: 0.35, jitter: 0.2, mixup: 0.9, resolutions: [0.571, 0.857, 0.857]}
model:
  image:
    patch_size: 4
    stem: [64, 128]
    residual_stem: false
    width: 256
    depth: 1
    heads: 8
    mlp_ratio: 1
    pooling: mean
    standardise: true
  text:
    width: 64
    depth: 1
    heads: 2
    mlp_ratio: 1
    pooling: mean
    standardise: true
    context_length: 64
    min_word_count: 2
    word_dropout: 0.3
  embed_dim: 256
  temperature: 0.18
  learn_temperature: false
  self_supervision: 0.3
  refit: true  # post-hoc CCA projection
  lr: 0.002
  optimizer: {decay: linear, word_lr_scale: 50, muon_lr_scale: 5, muon_weight_decay: 0.5, text_muon_share: 0.3}
trainer:
  max_epochs: 35  # in epochs, so that the length grows with the data
