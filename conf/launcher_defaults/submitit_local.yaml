# @package hydra.launcher
# The launcher's own default ends a job after 60 minutes, and has no setting to requeue it. This is 30 days.
timeout_min: 43200
