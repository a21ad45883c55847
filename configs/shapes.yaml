# A ViT and a causal text tower learn 243 generated shapes in seconds. A bare `clipmini fit` runs this.
seed_everything: 0
validations: 4
threads: 1  # too small to gain from more, and one thread never waits for another on a busy machine
data:
  source: shapes
  image_size: 32
  batch_size: 64
model:
  image: {patch_size: 8, width: 64, depth: 2, heads: 4, mlp_ratio: 2, pooling: max}
  text: {width: 64, depth: 2, heads: 4, mlp_ratio: 2, pooling: mean, context_length: 8}
  embed_dim: 64
  lr: 0.003
trainer:
  max_steps: 240
  precision: 32-true  # too small to gain from bfloat16
