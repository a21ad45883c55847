# Small trainable towers on frozen pretrained backbones (LiT). Needs the `pretrained` extra, and suits any source.
# Each backbone was trained on only images or only text, so this run still learns to align them.
seed_everything: 0
validations: 4
data:
  source: jxie/flickr8k  # or --data.source path/to/data
  image_size: 224
  batch_size: 256
  captions_per_image: 2
  augment: {mixup: 1.0}  # applied to the cached features
model:
  image:
    pretrained: facebook/dinov2-small
    feature_dropout: 0.2
    width: 384
    depth: 1
    heads: 6
    mlp_ratio: 2
    pooling: mean
  text:
    pretrained: sentence-transformers/all-MiniLM-L6-v2
    feature_dropout: 0.1
    width: 384
    depth: 1
    heads: 6
    mlp_ratio: 2
    causal: false
    pooling: mean
  embed_dim: 512
  temperature: 0.06
  learn_temperature: false
  lr: 0.001
  optimizer: {decay: linear, weight_decay: 0.2}
trainer:
  max_epochs: 24  # 552 steps on Flickr8k
