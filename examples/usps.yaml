# Handwritten digits (Hull, 1994). Put usps.h5 beside this file: examples/README.md says where
# to get it.
name: usps
task: classification
data:
  train: {file: usps.h5, x: train/data, y: train/target}
  test:  {file: usps.h5, x: test/data,  y: test/target}
model:
  - linear: $width
  - relu
  - linear: output
training: {optimizer: adam, lr: $lr, weight_decay: 0, batch_size: 32, epochs: 10}
parameters:
  width: {values: [32, 64]}
  lr: {values: [1e-3, 3e-3]}
seeds: 8
