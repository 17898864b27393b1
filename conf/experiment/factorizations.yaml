# @package _global_
# BSR's analyses, and the time that each factorization takes to set up.
common:
  hundred: job=factorize noise.bands=100
  scs: job=factorize noise=aof noise.solver=scs noise.bands=10
quick:
  minutes: 1.2
  sweeps:
    - job=bsr
    - ${common.hundred} noise=bsr steps=1000,100000,10000000
    - ${common.hundred} noise=toeplitz steps=1000,100000
    - ${common.hundred} noise=aof steps=700,2000
    - ${common.scs} steps=20,40
standard:
  minutes: 20
  sweeps:
    - ${common.hundred} noise=identity,workload,sqrt,aof,bisr,blt steps=1000
    - ${common.hundred} noise=aof steps=10000
    - ${common.hundred} noise=toeplitz steps=1000000
    - ${common.hundred} noise=aof steps=1000,2000 engine=jax-privacy
    - ${common.hundred} noise=toeplitz steps=10000 engine=jax-privacy
    - ${common.scs} steps=80,160 noise.time_limit_s=600
    - job=factorize noise=bsr steps=10000000 noise.bands=1000
    - model=convnet noise=bsr,bisr,blt noise.bands=100 batch_size=256 steps=9
    - task=sst2 model=distilroberta task.head=true mech=lora noise=bsr noise.bands=100 batch_size=256 steps=1 precision=bf16
paper: ${quick}
