# @package _global_
defaults:
  - override /tuning: full
  - override /clipping: auto
  - override /noise: lmo

mech: lmo
