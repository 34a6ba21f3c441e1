"""Answers every poll with a heartbeat that is one step further each second. Its source runs in a pod."""

import asyncio
import sys
import time

from tuneguard.api.records import Activity, Heartbeat, Memory, Progress, SliceShape
from tuneguard.guard.server import PORT

TOTAL_STEPS, LENGTH = 100_000, 2048


def heartbeat(step: int, rows: int = 8) -> Heartbeat:
    progress = Progress(step=step, total_steps=TOTAL_STEPS, resumed_from_step=0, committed_step=step, loss=9 / step)
    return Heartbeat(
        rank=0,
        pid=1,
        time=time.time(),
        activity=Activity.TRAIN,
        slice=SliceShape(rows=rows, length=LENGTH),
        memory=Memory(allocated=2**34, reserved=2**35, peak=2**35),
        progress=progress,
    )


def step_since(began: float) -> int:
    return 1 + int(time.time() - began)


async def serve(began: float) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.0 200 OK\r\n\r\n[{heartbeat(step_since(began)).to_json()}]".encode())
        writer.close()  # as the real guard does, so that each poll costs a connection

    server = await asyncio.start_server(answer, port=PORT, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1])))
