# What the gate and the monitor check on cluster.yaml's workers. The head is in neither group.
# There is no kernel_log check: an unprivileged pod cannot read the kernel's log.
version: 1
name: gpu-fleet

checks:
  - {check: checkpoint, path: /models/current}
  - {check: model, path: /models/current, needs: [checkpoint]}
  - {check: gpu_health}
  - {check: paths, min_shm: 4GiB}

groups:
  amd:
    select: {labels: {pool: amd}}
    expect: 2
    checks:
      - {check: gpus, count: 8, arch: gfx942}
      - {check: compute, count: 8, needs: [gpus]}
      - {check: gemm, needs: [compute]}
      - {check: collective, needs: [compute]}

  blackwell:
    select: {labels: {pool: blackwell}}
    expect: 4
    min_passing: 3
    checks:
      - {check: gpus, count: 4, arch: sm_120, min_memory: 90GiB}
      - {check: compute, count: 4, needs: [gpus]}
      - {check: gemm, needs: [compute]}
      - {check: collective, needs: [compute]}
