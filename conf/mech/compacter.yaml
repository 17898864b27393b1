# @package _global_
defaults:
  - override /tuning: compacter
  - override /clipping: auto
  - override /noise: gaussian

mech: compacter
