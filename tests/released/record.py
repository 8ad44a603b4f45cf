"""Has the release write the files of this folder. README.md says how to run it."""

import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tarfile
from datetime import UTC, datetime
from pathlib import Path

from scenario import MODEL, RUNS, SOURCE, push_models

from tests.support.fake_hub import FakeHub

HERE = Path(__file__).absolute().parent
EXAMPLES = HERE / "examples"
SCRATCH = Path("/tmp/layerproof-0.1.0")  # the only path that the files may name
AREAS = ("downloads", "shards", "results", "reports", "watch")


def copy_examples(release):
    def blocks(page, language):
        return re.findall(rf"```{language}\n(.*?)```", (release / page).read_text(), re.DOTALL)

    linear, mla = blocks("docs/own-kernel.md", "python")
    pages = ["README.md", *sorted(page.relative_to(release) for page in release.glob("docs/*.md"))]
    lines = (line for page in pages for block in blocks(page, "sh") for line in block.splitlines())
    examples = {
        "my_linear.py": linear,
        "my_mla.py": mla,
        "release.yaml": blocks("docs/configuration.md", "yaml")[0],
        "worker.yaml": blocks("docs/deployment.md", "yaml")[0],
        "watch.yaml": blocks("docs/triggers.md", "yaml")[0],
        "commands.txt": "".join(f"{line}\n" for line in lines if line.startswith("layerproof ")),
    }
    for name, text in examples.items():
        (EXAMPLES / name).write_text(text)


def write_interface():
    import yaml
    from interface import interface
    from layerproof.report.catalogue import catalogue

    from layerproof.api import Settings

    (HERE / "interface.txt").write_text("".join(f"{line}\n" for line in interface()))
    everything = Settings(rules={name: rule.severity for name, rule in sorted(catalogue().items())})
    (HERE / "every-setting.yaml").write_text(yaml.safe_dump(everything.model_dump(mode="json"), sort_keys=False))


def watch():
    from layerproof.watch.survey import record_run, survey

    from layerproof.settings.watch import WatchList

    watch_list = WatchList(settle_seconds=0, repos=[{"repo": MODEL}])
    [ready] = survey(watch_list.repos[0], watch_list, datetime.now(UTC))
    record_run(ready, "00000000-0000-0000-0000-000000000001")


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def pack(home):
    for large in (*home.glob(f"downloads/{SOURCE.replace('/', '--')}@*"), home / "results/source-passes"):
        shutil.rmtree(large)
    with tarfile.open(HERE / "home.tar.xz", "w:xz") as archive:
        for area in AREAS:
            archive.add(home / area, area, filter=without_owner)


def main():
    SCRATCH.mkdir()
    hub, home = FakeHub(), SCRATCH / "home"
    os.environ.update(LAYERPROOF_HOME=str(home), HF_ENDPOINT=hub.url, HF_HOME=str(SCRATCH / "hub"))
    push_models(hub)
    copy_examples(Path.cwd())
    write_interface()
    folder = shutil.copytree(EXAMPLES, SCRATCH / "examples")
    for command in RUNS.values():
        subprocess.run([sys.executable, "-m", "layerproof", *command.split()], cwd=folder, check=False)
    watcher = multiprocessing.get_context("spawn").Process(target=watch)  # the hub's client reads HF_ENDPOINT on import
    watcher.start()
    watcher.join()
    pack(home)
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
