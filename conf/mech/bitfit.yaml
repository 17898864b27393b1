# @package _global_
defaults:
  - override /tuning: bitfit
  - override /clipping: auto
  - override /noise: gaussian

mech: bitfit
