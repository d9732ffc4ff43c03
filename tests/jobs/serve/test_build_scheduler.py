import asyncio

from jobs.serve import build_scheduler
from jobs.serve.bank_store import BankStore
from jobs.serve.errors import OverloadedError
from jobs.serve.messages import BuildRequest, BuildResult
from jobs.serve.settings import ServiceSettings


def test_long_build_sends_heartbeats_and_excess_builds_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(build_scheduler, "HEARTBEAT_SECONDS", 0.01)
    store = BankStore(ServiceSettings(banks=str(tmp_path)))

    async def run_scenario():
        may_finish = asyncio.Event()

        class SlowReplicaClient:  # A real fit takes minutes.
            async def build_bank(self, request, on_progress):
                await may_finish.wait()
                return BuildResult(b"bank", [])

        scheduler = build_scheduler.BuildScheduler(store, SlowReplicaClient())
        starts = [
            scheduler.start_build(f"b{index}", BuildRequest({}, fit=True), False, is_polled=True)
            for index in range(build_scheduler.MAX_BUILDS + 1)
        ]
        *tasks, error = await asyncio.gather(*starts, return_exceptions=True)
        assert isinstance(error, OverloadedError) and error.retry_seconds == 10
        claim_time = store.read_build_record("b0").updated
        while store.read_build_record("b0").updated == claim_time:
            await asyncio.sleep(0.01)
        may_finish.set()
        await asyncio.gather(*tasks)

    asyncio.run(asyncio.wait_for(run_scenario(), 120))
    assert store.read_build_record("b0") is None and store.get_bank_file("b0").read() == b"bank"
