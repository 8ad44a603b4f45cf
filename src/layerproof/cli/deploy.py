"""`layerproof deploy`."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from layerproof.settings.watch import chosen_watch_list, load_watch_list

MIN_CRASH_AFTER = 45  # a heartbeat comes every 30 s, and some come late

WatchOption = Annotated[
    str | None, Parameter(metavar="FILE", help="The watch list. Else LAYERPROOF_WATCH_LIST, else configs/watch.yaml.")
]


@Parameter(name="*")
@dataclass(kw_only=True)
class DeployFlags:
    watch: WatchOption = None
    gpu_runs: Annotated[
        int | None, Parameter(help="How many runs the GPU pool allows at once.", validator=Number(gte=1))
    ] = None
    crash_after: Annotated[
        int | None,
        Parameter(
            help="Seconds with no heartbeat after which a run is Crashed.", validator=Number(gte=MIN_CRASH_AFTER)
        ),
    ] = None

    def arguments(self) -> list[str]:
        """The same flags again, for a command that starts in another folder."""
        given = {
            "--watch": chosen_watch_list(self.watch),
            "--gpu-runs": self.gpu_runs,
            "--crash-after": self.crash_after,
        }
        return [f"{flag}={value}" for flag, value in given.items() if value is not None]


def deploy(*, flags: DeployFlags | None = None) -> int:
    """Create or update the deployments, pools and automations on the server at PREFECT_API_URL."""
    from layerproof.service.client import api_url
    from layerproof.service.deploy import deploy_all

    flags = flags or DeployFlags()
    file, watch_list = chosen_watch_list(flags.watch), load_watch_list(flags.watch)
    saved_list = deploy_all(watch_list, file, flags.gpu_runs, flags.crash_after)
    print(f"Deployed validate-checkpoint, check-kernels and watch-checkpoints to {api_url()}")
    watched = f"what {saved_list} lists, as saved in the UI" if saved_list else ", ".join(map(str, watch_list.watched))
    print(f"  watched: {watched or 'nothing (give --watch FILE)'}")
    print(f"  nightly: {', '.join(map(str, watch_list.nightly)) or 'the kernels only'}")
    return 0
