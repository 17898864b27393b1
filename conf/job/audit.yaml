# @package _global_
defaults:
  - override /model: gpt2-tiny

job: audit
