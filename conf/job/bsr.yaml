# @package _global_
job: bsr
