# @package _global_
defaults:
  - override /tuning: full
  - override /clipping: none
  - override /noise: none

mech: nonprivate
