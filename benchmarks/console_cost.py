"""Measures how much an open console page reduces the nodes' frame rate.

    python benchmarks/console_cost.py [--fps 30] [--seconds 10] [--rounds 3] [--chromium]

The simulated camera publishes to the real nodes while a page is alternately closed and open. A browser usually runs on
another machine, so by default an HTTP client makes the page's requests. --chromium runs a real browser on this machine.
An --fps above the nodes' maximum rate measures the cost with no idle CPU time.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from statistics import fmean

import aiohttp

from insitu_ros.cli.commands.demo import DEMONSTRATION_SECONDS, TAUGHT_NAMES, render_camera_sweep
from insitu_ros.cli.commands.demo_environment import DemoEnvironment
from insitu_ros.config import FILTER
from insitu_ros.console.preview_stream import RATE_KEY
from insitu_ros.ros.client import Client
from insitu_ros.ros.results import Status
from insitu_ros.simulation.scenes import Demonstration

WARMUP_SECONDS = 5.0  # after a page opens or closes, excluded from the measurement
GALLERY_POLL_INTERVAL_SECONDS = 2.0  # as in the page's main.js

PageRunner = Callable[[str], Awaitable[None]]  # takes the console's URL, and runs until it is canceled


async def run_no_page(_: str) -> None:
    await asyncio.Future()


async def run_emulated_page(console_url: str) -> None:
    async with (
        aiohttp.ClientSession(console_url, raise_for_status=True) as session,
        session.ws_connect("/api/live") as websocket,
    ):

        async def poll_gallery() -> None:
            while True:
                response = await session.get("/api/objects")
                await response.read()
                await asyncio.sleep(GALLERY_POLL_INTERVAL_SECONDS)

        async def receive_frames() -> None:
            while True:
                await websocket.send_str("")
                await websocket.receive_str()

        await asyncio.gather(poll_gallery(), receive_frames())


async def run_chromium_page(console_url: str) -> None:
    from playwright.async_api import async_playwright

    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.goto(console_url)
        await asyncio.Future()


async def measure_frame_rate(run_page: PageRunner, console_url: str, client: Client, duration_seconds: float) -> float:
    """Return the mean rate in Hz that the temporal filter reports while the page runs."""
    statuses: list[Status] = []
    page_task = asyncio.ensure_future(run_page(console_url))
    await asyncio.sleep(WARMUP_SECONDS)
    unsubscribe = client.on_status(statuses.append)
    await asyncio.sleep(duration_seconds)
    unsubscribe()
    page_task.cancel()
    with suppress(asyncio.CancelledError):
        await page_task
    return fmean(float(status.values[RATE_KEY]) for status in statuses if status.node == FILTER)


@contextmanager
def start_console(namespace: str) -> Iterator[str]:
    """Run `insitu console` until the block ends, and yield its URL."""
    command = [sys.executable, "-m", "insitu_ros.cli", "console", "--port", "0", "--namespace", namespace]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fps", type=float, default=30)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chromium", action="store_true")
    args = parser.parse_args()
    runner_by_state: dict[str, PageRunner] = {
        "closed": run_no_page,
        "open": run_chromium_page if args.chromium else run_emulated_page,
    }
    rates_by_state: dict[str, list[float]] = {state: [] for state in runner_by_state}
    with DemoEnvironment({}) as environment:
        client = environment.client
        for name in TAUGHT_NAMES:
            client.learn(name, clip=(shot.image for shot in Demonstration(name).film(DEMONSTRATION_SECONDS)))
        with environment.stream_images(render_camera_sweep(), args.fps), start_console(environment.namespace) as url:
            for _ in range(args.rounds):
                for state, run_page in runner_by_state.items():
                    rate = asyncio.run(measure_frame_rate(run_page, url, client, args.seconds))
                    rates_by_state[state].append(round(rate, 1))
    cost_percent = 100 * (1 - fmean(rates_by_state["open"]) / fmean(rates_by_state["closed"]))
    print(json.dumps({"camera_fps": args.fps, **rates_by_state, "cost_percent": round(cost_percent, 1)}))


if __name__ == "__main__":
    main()
