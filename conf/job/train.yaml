# @package _global_
defaults:
  - override /task: digits

job: train
