# The work pools. `layerproof deploy` creates those that are absent and leaves the others as you have set them.
# A pool's limit is a count of its unfinished runs in the database, so a server restart cannot leak a slot.

pools:
  - name: layerproof-gpu
    description: Validations and kernel checks. A run uses every free GPU of its host, so allow one for each host.
    concurrency_limit: 1

  - name: layerproof-watch
    description: The watcher. It needs no GPU, and in a pool of its own it never waits for a validation.
    concurrency_limit: 4
