"""A trainer that waits to be interrupted, and the checks of long and large jobs that remote providers share."""

import asyncio
import json
import os
import random
import tarfile
import zlib

import trainwright as tw

STATE_BYTES = 40 * 2**20
"""The size of the trainer's checkpoint, which is more than one of Ray's chunks."""
DATA_MIB = int(os.environ.get("TEST_DATA_MIB", "40"))
"""The size of a large job's data file. A data set's limit is 256."""
MANY_ITEMS = 3000


class Trainer(tw.InnerTrainer):
    """Takes one step, saves a checkpoint and waits. It finishes only if it resumes from that checkpoint."""

    name = "interruptible"
    resumes = True

    class Config(tw.Table):
        crashes: bool = False
        """Whether the process dies as soon as the checkpoint is saved."""

    def prepare(self, model):
        pass

    async def train(self, training, adapter):
        state = random.Random(0).randbytes(STATE_BYTES)
        training.record(training.first_step, 0.5, {}, 1, 0)
        if not training.checkpoint:
            with training.saving_checkpoint() as folder:
                (folder / "state").write_bytes(state)
                (folder / "node").write_text(os.environ.get("NODE", ""))
            if self.config.crashes:
                os._exit(1)
            await asyncio.Event().wait()
        assert zlib.crc32((training.checkpoint / "state").read_bytes()) == zlib.crc32(state)
        adapter.mkdir()
        (adapter / "skill").write_text("75")


@tw.hookimpl
def register_inner_trainers(register):
    register(Trainer)


class LongJobChecks:
    """Additions to a `testing.ProviderSuite`."""

    def interruptible_bundle(self, **keys):
        bundle = self.bundle(trainer={"type": Trainer.name, **keys})
        changes = {"plugins": (*bundle.plugins, __name__), "checkpoint_folder": self.folder / "unfinished"}
        return bundle.model_copy(update=changes)

    async def wait_for_checkpoint(self, provider, handle):
        """Poll a job until its checkpoint is in the home, and return the name of the node that saved it."""
        checkpoint = self.folder / "unfinished/checkpoint.tar"
        async with asyncio.timeout(240):
            while not checkpoint.exists():
                assert await provider.poll(handle)
                await asyncio.sleep(0.1)
        with tarfile.open(checkpoint) as archive:
            return archive.extractfile("trainer/node").read().decode()

    async def check_that_it_resumes(self, provider, handle):
        result = await self.finish(provider, handle)
        await provider.cancel(handle)
        assert result.scores, result.fault
        assert "resuming after 1 steps" in (self.folder / "collected/job.log").read_text()
        lines = (self.folder / "collected/metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines] == [1, 2]

    def test_a_large_data_file_and_thousands_of_items_arrive(self):
        async def check(provider, bundle):
            handle = await provider.start(bundle, "key-1")
            result = await self.finish(provider, handle)
            await provider.cancel(handle)
            assert len(result.scores or ()) == MANY_ITEMS, result.fault

        bundle = self.bundle()
        row = json.dumps({"prompt": "Où est ma carte ? " * 10, "answer": "card arrival"}, ensure_ascii=False) + "\n"
        files = {**bundle.job.files, "train.jsonl": row * (DATA_MIB * 2**20 // len(row.encode()))}
        items = tuple({**bundle.items[0], "prompt": f"What is in box {number}?"} for number in range(MANY_ITEMS))
        large = bundle.model_copy(update={"job": bundle.job.model_copy(update={"files": files}), "items": items})
        self.drive(check(self.provider(), large))
        assert len((self.folder / "collected/hidden_eval.jsonl").read_text().splitlines()) == MANY_ITEMS
