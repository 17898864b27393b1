kind: workload
