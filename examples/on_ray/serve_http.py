"""Classifies images over HTTP with Ray Serve: one replica a GPU, with dynamic batching."""

import asyncio
import contextlib
import io
import signal
from typing import Any

import cluster

# isort: split
import numpy as np
from ray import serve
from ray.exceptions import RayActorError
from starlette.requests import Request
from starlette.responses import JSONResponse

from images import MOST_IMAGES, Pixels, classify, decode

MOST_BYTES = 32 << 20
ATTEMPTS = 5


class Classifier:
    """Ray pickles the compiled module to each replica, and to any that replaces a dead one."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @serve.batch(max_batch_size=MOST_IMAGES, batch_wait_timeout_s=0.005)  # type: ignore[untyped-decorator]
    async def __call__(self, images: list[Pixels]) -> list[dict[str, Any]]:
        # A call releases the GIL, so the next batch gathers meanwhile.
        return await asyncio.to_thread(classify, self.model, np.stack(images))


class Door:
    """Decodes a request. If its replica dies, it goes to another, or waits for the new one."""

    def __init__(self, classifier: Any) -> None:
        self.classifier = classifier

    async def __call__(self, request: Request) -> JSONResponse:
        body = io.BytesIO()
        async for chunk in request.stream():
            if body.tell() + body.write(chunk) > MOST_BYTES:
                return JSONResponse({"error": f"an image may have {MOST_BYTES >> 20} MiB"}, 413)
        try:
            pixels = await asyncio.to_thread(decode, body)
        except ValueError as error:
            return JSONResponse({"error": str(error)}, 400)
        for attempt in range(ATTEMPTS):
            with contextlib.suppress(RayActorError):
                return JSONResponse(await self.classifier.remote(pixels))
            await asyncio.sleep(0.25 * 2**attempt)
        return JSONResponse({"error": "no replica stayed alive to answer"}, 503)


def main() -> None:
    parser = cluster.parser_for(__doc__)
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    arguments = parser.parse_args()
    model, replicas, gpus = cluster.load(arguments.engine)

    classifier = serve.deployment(
        num_replicas=replicas,
        max_ongoing_requests=2 * MOST_IMAGES,
        health_check_period_s=2,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
    )(Classifier)
    door = serve.deployment(
        num_replicas=replicas,
        max_ongoing_requests=4 * MOST_IMAGES,
        ray_actor_options={"num_cpus": 0},
    )(Door)
    with cluster.local_ray(), contextlib.suppress(KeyboardInterrupt):
        serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
        serve.run(door.bind(classifier.bind(model)))
        print(f"Try: curl --data-binary @cat.jpg http://127.0.0.1:{arguments.port}/", flush=True)
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
