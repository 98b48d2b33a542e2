import ast
import gc
import sys
import threading

import pytest

from stand_ins import SUBMIT, Script


@pytest.mark.skipif(sys.version_info >= (3, 11, 8), reason="this Python's parser has no race")
async def test_an_episode_survives_another_thread_parsing_while_its_items_are_drawn(lab):
    """A collection is where a parse can lose the GIL. Each one in the first parse of a draw lets another parse run."""
    interrupted, thresholds = [], gc.get_threshold()

    def interrupt(_phase, _details):
        frame = sys._getframe(1)
        if threading.current_thread().name.startswith("asyncio") and frame.f_code.co_name == "parse":
            if frame.f_globals is vars(ast) and not interrupted:
                interrupted.append(frame)
            if frame in interrupted:
                (other := threading.Thread(target=ast.parse, args=["1"])).start()
                other.join()
            elif interrupted:
                gc.set_threshold(*thresholds)

    async with lab.engine("provider.type=simulator") as engine:
        task = engine.task()
        gc.callbacks.append(interrupt)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            episode = await engine.run_episode(task, Script(SUBMIT), 0)
        finally:
            gc.callbacks.remove(interrupt)
            gc.set_threshold(*thresholds)
    assert interrupted and episode.status == "completed"
