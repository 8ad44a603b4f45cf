# Every stage at its defaults: the gate for a release.
# `engine` also needs --engine-python, and `serving` --endpoint or serving.command.
