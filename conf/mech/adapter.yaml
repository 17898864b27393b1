# @package _global_
defaults:
  - override /tuning: adapter
  - override /clipping: auto
  - override /noise: gaussian

mech: adapter
