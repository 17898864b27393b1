# @package hydra.launcher
# The launcher's own defaults end a job after 60 minutes. With these, Slurm requeues it every 4 hours, for up to
# 30 days of run time, and a training run resumes from its checkpoint.
timeout_min: 240
max_num_timeout: 179
