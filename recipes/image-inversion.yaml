# Textual inversion: teach Stable Diffusion one new word from a few images. Captions are optional. Needs a GPU.
#   snugpack train recipes/image-inversion.yaml data.train=FOLDER "diffusion.token=<my-cat>" diffusion.init_text=cat
task: diffusion
model:
  name: stable-diffusion-v1-5/stable-diffusion-v1-5
data:
  max_pixels: 512x512
diffusion:
  token: <my-thing>
  vectors: 2
training:
  per_device_train_batch_size: 4
  max_steps: 1000
  learning_rate: 5.0e-3
  save_steps: 250
