# Two objects in a relation, where word order matters. Watch val/swap_acc leave the 50% of a bag of words.
seed_everything: 0
validations: 8
data:
  source: shapes_scenes
  image_size: 48
  batch_size: 256  # large, so that scenes with the same words meet in a batch
model:
  image: {patch_size: 4, stem: [16, 32], width: 64, depth: 2, heads: 4, mlp_ratio: 2, pooling: max}
  text: {width: 64, depth: 2, heads: 4, mlp_ratio: 2, pooling: end, context_length: 12}
  embed_dim: 64
  lr: 0.003
  optimizer: {decay: linear, muon_lr_scale: 5}
trainer:
  max_steps: 322
  precision: 32-true  # too small to gain from bfloat16
