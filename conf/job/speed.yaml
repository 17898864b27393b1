# @package _global_
job: speed
