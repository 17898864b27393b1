# @package _global_
defaults:
  - override /tuning: full
  - override /clipping: ghost
  - override /noise: gaussian

mech: ghost
