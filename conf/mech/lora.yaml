# @package _global_
defaults:
  - override /tuning: lora
  - override /clipping: auto
  - override /noise: gaussian

mech: lora
