# The published Flickr8k baseline, as a reference: plain towers, AdamW, one caption per image per epoch.
seed_everything: 0
validations: 4
data:
  source: jxie/flickr8k  # or --data.source path/to/flickr8k
  image_size: 128
  batch_size: 64
  augment: {flip: true}
model:
  image: {patch_size: 16, width: 192, depth: 4, heads: 4, pooling: cls}
  text: {width: 192, depth: 4, heads: 4, pooling: end}
  embed_dim: 192
  lr: 0.0003
trainer:
  max_epochs: 20  # 1,860 steps
  precision: 32-true
