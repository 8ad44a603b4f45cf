"""`python -m dry_load GPU MAJOR MINOR`: plays that GPU, and answers requests until its standard input ends.

A request is a line of JSON, and the answer is the file `reply`. Importing vLLM takes longer than most loads, so it is
done once, and each request gets a fork. This only records what happened: the engine stage decides what is a fault.
"""

import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

from .errors import describe


def answer(reply: dict[str, Any]) -> None:
    Path("reply.part").write_text(json.dumps(reply))
    Path("reply.part").rename("reply")


def main() -> None:
    gc.disable()  # nearly all that is made here lives to the end, and a fork's life is one load
    reply: dict[str, Any] = {"step": "setup"}
    try:
        from .platform import play_gpu

        play_gpu(sys.argv[1], (int(sys.argv[2]), int(sys.argv[3])))
        from .load import dry_load

        failure = None
    except Exception as error:
        failure = describe(error)
    reply["version"] = getattr(sys.modules.get("vllm"), "__version__", "")
    for line in sys.stdin:
        if failure:
            answer(reply | {"error": failure})
        elif not (child := os.fork()):
            try:
                dry_load(json.loads(line), reply)
            except Exception as error:
                reply["error"] = describe(error)
            answer(reply)
            os._exit(0)
        elif status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            sys.exit(128 - status if status < 0 else status)  # as a shell tells of a signal
    os._exit(0)  # tearing down the imports takes seconds


if __name__ == "__main__":
    main()
