# Every key and its type is in dpbench/settings.py; docs/settings.md describes them.
# A later group may override an earlier one: the job picks a task, the task a model, and mech the three parts.
defaults:
  - schema
  - _self_
  - model: gpt2
  - task: synthetic
  - tuning: full
  - clipping: auto
  - noise: gaussian
  - mech: full
  - job: speed
  - optional launcher_defaults: ${hydra/launcher}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

data_dir: ${oc.env:DPBENCH_DATA,null}

hydra:
  output_subdir: null
  job:
    name: dpbench
