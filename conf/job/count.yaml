# @package _global_
job: count
