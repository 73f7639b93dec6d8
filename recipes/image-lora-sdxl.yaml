# A LoRA for SDXL, from a folder of captioned images. Needs a GPU.
#   snugpack train recipes/image-lora-sdxl.yaml data.train=FOLDER
task: diffusion
model:
  name: stabilityai/stable-diffusion-xl-base-1.0
  lora: {rank: 16, alpha: 16}
data:
  max_pixels: 1024x1024
  snap: 32
training:
  per_device_train_batch_size: 8
  num_train_epochs: 50
  learning_rate: 1.0e-4
  gradient_checkpointing: true
  save_steps: 250
