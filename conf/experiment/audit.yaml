# @package _global_
# Lower bounds on ε, by attack.
common:
  audit: job=audit audit.trials=1000000 audit.probes=0
  labels: ${common.audit} mech=lmo noise.released=0.3,0.7,2,3 steps=1 privacy.delta=1e-10
quick:
  minutes: 0.4
  sweeps:
    - ${common.labels}
standard:
  minutes: 5
  sweeps:
    - ${common.labels} noise.reading=rate
    - job=audit steps=1
    - ${common.audit} mech=full,lmo,bsr,aof,toeplitz,bisr,blt
    - ${common.audit} mech=bsr noise.sampler=fixed noise.bands=4
paper:
  minutes: 1
  sweeps: ["${common.labels} noise.reading=rate,mean"]
