# @package _global_
job: factorize
