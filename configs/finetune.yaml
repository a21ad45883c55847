# Adapt both towers of a pretrained model to your captions or class labels:
#   clipmini fit --config finetune --data.source PATH
# Needs the `pretrained` extra. The text head is fitted to cached image embeddings first, and then LoRA trains with it.
seed_everything: 0
validations: 1  # each one is a pass through the image tower
data:
  image_size: 224
  batch_size: 16
  text_batch_size: 256  # their features are cached, so negatives are nearly free
  captions_per_image: 2
  max_captions: 2  # encoding a caption costs a third as much as an image
  augment: {min_crop: auto, flip: auto, rotate: auto}  # only for class labels
model:
  pretrained: google/siglip2-base-patch16-224
  probe_steps: 150
  lora_rank: 8
  pull: 1.0  # weight of the distillation loss
  learn_temperature: false
  class_temperature: 0.03  # at the base model's, the probe leaves almost no loss for the adapters to learn from
  lr: 0.00004
  optimizer: {warmup: 0.1, decay: linear, lora_lr_scale: 37.5}
trainer:
  max_steps: 100
