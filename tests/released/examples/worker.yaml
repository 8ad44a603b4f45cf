kernels:
  linear: /opt/kernels/nvfp4_gemm
flow:
  notify: slack-webhook/releases
