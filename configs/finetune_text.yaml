# Fine-tune only the text tower, so that image embeddings stay as they are:
#   clipmini fit --config finetune_text --data.source PATH
# Needs the `pretrained` extra. The frozen layers run once per image and caption, and only the last text layers train.
seed_everything: 0
validations: 15
data:
  image_size: 224
  batch_size: 128
  captions_per_image: 2
  max_captions: 2  # encoding a caption costs a third as much as an image
model:
  pretrained: google/siglip2-base-patch16-224
  pull: 1.0  # weight of the distillation loss
  learn_temperature: false
  lr: 0.00004
  optimizer: {warmup: 0.1, decay: linear}
trainer:
  max_steps: 150
