repos:
  - repo: acme/model-NVFP4
    source: acme/model
    targets: [vllm:b200:tp8]
orgs:
  - org: acme
    pattern: "*-NVFP4"
    source: acme/*          # acme/x-NVFP4 is compared with acme/x
    profile: quick
    skip_existing: true
folders:
  - folder: /data/exports
    pattern: step-*
nightly:
  - model: acme/model-NVFP4
    cron: 30 3 * * *
