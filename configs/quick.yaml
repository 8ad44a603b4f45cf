# The checkpoint's own bytes only: no kernel qualification and no model run.
stages: [structure, projections]
