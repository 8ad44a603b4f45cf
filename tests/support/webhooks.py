"""Deliveries in the shape that the hub sends."""


def delivery(repo, commit="a" * 40, ref="refs/heads/main", kind="model"):
    return {
        "event": {"action": "update", "scope": "repo.content"},
        "repo": {"type": kind, "name": repo, "id": "6366c000a2abcdf2fd69a080", "private": False, "headSha": commit},
        "updatedRefs": [{"ref": ref, "oldSha": "0" * 40, "newSha": commit}],
        "webhook": {"id": "6390e855e30d9209411de93b", "version": 3},
    }
