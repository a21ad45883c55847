# The published shapes model: a small CNN, and one bidirectional attention layer pooled at [CLS].
seed_everything: 0
validations: 5
data:
  source: shapes
  image_size: 32
  batch_size: 16
model:
  image: {kind: cnn, width: 256}
  text: {width: 64, depth: 1, heads: 4, causal: false, pooling: cls, context_length: 8}
  embed_dim: 64
  temperature: 0.07
  learn_temperature: false
  lr: 0.002
trainer:
  max_epochs: 50
  precision: 32-true
