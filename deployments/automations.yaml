# A run whose host has died reports nothing, and would hold its slot for ever. These end it.
# They touch only runs with the tag that prefect.yaml gives. Prefect refuses to crash a run that has ended.

automations:
  - name: "layerproof: crash a run that has gone silent"
    trigger:
      type: event
      posture: Proactive
      match: &any_run
        prefect.resource.id: prefect.flow-run.*
      match_related: &deployed_by_us
        prefect.resource.id: prefect.tag.layerproof-deployed
      for_each: [prefect.resource.id]
      after: [prefect.flow-run.heartbeat]
      expect:
        - prefect.flow-run.heartbeat
        - prefect.flow-run.Completed
        - prefect.flow-run.Failed
        - prefect.flow-run.Incomplete
        - prefect.flow-run.Misuse
        - prefect.flow-run.Cancelled
        - prefect.flow-run.Crashed
      within: 150 # five heartbeats: long enough to restart the server. `--crash-after` changes it.
    actions:
      - type: change-flow-run-state
        state: CRASHED
        message: Its heartbeats stopped. The worker or its host has died, or cannot reach the server.

  - name: "layerproof: crash a run that never started"
    trigger:
      type: event
      posture: Proactive
      match: *any_run
      match_related: *deployed_by_us
      for_each: [prefect.resource.id]
      after: [prefect.flow-run.Pending]
      expect:
        - prefect.flow-run.Running
        - prefect.flow-run.Failed
        - prefect.flow-run.Cancelled
        - prefect.flow-run.Crashed
      within: 900 # a run starts in seconds, or in minutes from a cold network disk
    actions:
      - type: change-flow-run-state
        state: CRASHED
        message: A worker took it and did not start it. The worker or its host has died.
