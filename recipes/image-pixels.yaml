# Fine-tune a small pixel model on photographs of any shape. Runs on a CPU.
#   snugpack train recipes/image-pixels.yaml data.train=FOLDER
task: diffusion
model:
  name: google/ddpm-cifar10-32
data:
  max_pixels: 32x32
  eval_share: 0.2
training:
  per_device_train_batch_size: 8
  num_train_epochs: 15
  learning_rate: 2.0e-5
