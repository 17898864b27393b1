# @package _global_
defaults:
  - override /tuning: full
  - override /clipping: materialize
  - override /noise: gaussian

mech: persample
