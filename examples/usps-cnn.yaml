# A small convolutional network for the digits of usps.yaml.
name: usps-cnn
task: classification
data:
  train: {file: usps.h5, x: train/data, y: train/target}
  test:  {file: usps.h5, x: test/data,  y: test/target}
model:
  - reshape: [1, 16, 16]
  - conv2d: {channels: 16, kernel: 3}
  - relu
  - conv2d: {channels: 32, kernel: 3}
  - relu
  - maxpool2d: 2
  - dropout: 0.25
  - flatten
  - linear: output
training: {optimizer: adam, lr: 1e-3, batch_size: 32, epochs: 10}
seeds: 4
