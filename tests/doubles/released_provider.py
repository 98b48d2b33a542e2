"""A provider that uses only what the first release offered. It carries only JSON, and keeps nothing after cancel."""

import shutil
import subprocess
import sys

import trainwright as tw

RUN = "import pathlib, sys, trainwright; trainwright.run_bundle(pathlib.Path(sys.argv[1]))"


class ReleasedProvider(tw.Provider):
    name = "released"

    def __init__(self, config, folder):
        super().__init__(config, folder)
        self.processes = {}

    def capacity(self):
        return 1

    async def start(self, bundle, key):
        if key not in self.processes:
            job = tw.JobFolder(self.folder / key)
            job.prepare(tw.Bundle.model_validate_json(bundle.model_dump_json()))
            with job.log.open("ab") as log:
                self.processes[key] = subprocess.Popen([sys.executable, "-c", RUN, job.path], stdout=log, stderr=log)
        return {"key": key}

    async def poll(self, handle):
        is_running = self.processes[handle["key"]].poll() is None
        return tw.JobFolder(self.folder / handle["key"]).read_progress() if is_running else None

    async def collect(self, handle, folder):
        return tw.JobFolder(self.folder / handle["key"]).collect(folder)

    async def cancel(self, handle):
        if process := self.processes.pop(handle["key"], None):
            process.kill()
            process.wait()
        shutil.rmtree(self.folder / handle["key"], ignore_errors=True)

    async def recover(self):
        return {key: {"key": key} for key in self.processes}


@tw.hookimpl
def register_providers(register):
    register(ReleasedProvider)
