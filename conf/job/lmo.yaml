# @package _global_
job: lmo
