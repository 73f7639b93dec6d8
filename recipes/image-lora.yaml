# A LoRA for Stable Diffusion 1.x or 2.x, from a folder of captioned images. Needs a GPU.
#   snugpack train recipes/image-lora.yaml data.train=FOLDER
task: diffusion
model:
  name: stable-diffusion-v1-5/stable-diffusion-v1-5
  lora: {rank: 16, alpha: 16}
data:
  max_pixels: 512x768
  snap: 32
training:
  per_device_train_batch_size: 8
  num_train_epochs: 50
  learning_rate: 1.0e-4
  save_steps: 250
