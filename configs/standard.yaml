# Every stage at its defaults: the gate for a release.
