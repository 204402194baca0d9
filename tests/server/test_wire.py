import asyncio
import json
import random
import signal
import subprocess
import sys

import gymnasium
import httpx
import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from minigrid_agentloop.episode.actions import COMMANDS
from minigrid_agentloop.server.levels import level_ids
from tests.support.servers import bundled_server, wait_until

RESET = {"type": "reset", "data": {"seed": 1, "level": "GoToObj"}}
STEP = {"type": "step", "data": {"command": "done"}}


def socket_to(url, **options):
    return connect(f"{url.replace('http', 'ws')}/ws", proxy=None, **options)


async def ask(socket, message):
    await socket.send(json.dumps(message) if isinstance(message, dict) else message)
    return json.loads(await socket.recv())["data"]


async def is_admitted(url):
    async with socket_to(url) as socket:
        try:
            return "observation" in await ask(socket, RESET)
        except ConnectionClosed:
            return False


async def play_beside_stock_minigrid(url, levels, seeds, steps):
    from openenv import GenericEnvClient

    endings = set()
    async with GenericEnvClient(base_url=url) as client:
        for level in levels:
            for seed in seeds:
                stock, chance = gymnasium.make(level_ids()[level]), random.Random(seed)
                view, _ = stock.reset(seed=seed)
                result = await client.reset(seed=seed, level_name=level)
                assert (result.observation["mission"], result.observation["level_name"]) == (view["mission"], level)
                for step in range(1, steps):
                    action = chance.choice([0, 1, 2, 2, 2, 3, 4, 5, 6])
                    _, reward, terminated, truncated, _ = stock.step(action)
                    result = await client.step({"command": COMMANDS[action]})
                    assert (result.reward, result.done) == (reward, terminated or truncated)
                    assert result.observation["step_idx"] == step
                    if result.done:
                        endings.add("won" if reward > 0 else "lost" if terminated else "capped")
                        break
    return endings


async def test_the_official_client_sees_stock_rewards_and_endings(server_url):
    levels = ["GoToLocal", "PickupLoc", "LavaGapS5", "Dynamic-Obstacles-5x5", "Fetch-5x5-N2"]
    assert await play_beside_stock_minigrid(server_url, levels, range(6), 200) == {"won", "lost", "capped"}


async def test_a_seed_gives_one_level_in_fresh_and_reused_sessions(server_url):
    resets = [{"type": "reset", "data": {"seed": seed, "level": "SynthSeq"}} for seed in range(12)]
    async with socket_to(server_url) as socket:
        reused = [await ask(socket, reset) for reset in resets]
    for reset, expected in zip(resets, reused, strict=True):
        async with socket_to(server_url) as socket:
            assert await ask(socket, reset) == expected
    assert len({answer["observation"]["state_hash"] for answer in reused}) == len(resets)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ("{not json", "Invalid JSON"),
        ("[1]", "JSON object"),
        pytest.param("[" * 50_000, "Invalid JSON", id="deep"),
        (b"\x00\x01", "text frame"),
        pytest.param('"' + "x" * 100_000 + '"', "at most 65536 bytes", id="oversized"),
        ({"type": "dance"}, "Unknown message type"),
        (STEP, "reset first"),
        ({"type": "step", "data": {"command": "jump"}}, "go forward"),
        ({"type": "reset", "data": {"level": "GoToOb"}}, "Did you mean GoToObj?"),
        ({"type": "reset", "data": {"level": "GoToObj", "level_name": "GoTo"}}, "different levels"),
        ({"type": "reset", "data": {"seed": -1}}, "seed must be a whole number"),
        ({"type": "reset", "data": {"seed": "1"}}, "seed must be a whole number"),
        ({"type": "reset", "data": {"max_steps": 0}}, "max_steps must be"),
        ({"type": "reset", "data": {"sede": 1}}, "no argument 'sede'"),
    ],
)
async def test_a_bad_message_gets_an_error_and_the_session_goes_on(server_url, message, complaint):
    async with socket_to(server_url) as socket:
        assert complaint in json.dumps(await ask(socket, message))
        assert "observation" in await ask(socket, RESET)


async def test_no_step_after_the_end(server_url):
    async with socket_to(server_url) as socket:
        await ask(socket, {"type": "reset", "data": {"seed": 1, "max_steps": 1}})
        assert (await ask(socket, STEP))["done"]
        assert "reset first" in (await ask(socket, STEP))["message"]


async def test_a_huge_message_closes_only_its_own_socket(server_url):
    async with socket_to(server_url) as socket:
        with pytest.raises(ConnectionClosed):
            await ask(socket, "x" * 2**21)
    assert await is_admitted(server_url)
    assert httpx.post(f"{server_url}/reset", content=b" " * 70_000, trust_env=False).status_code == 413


@pytest.mark.slow
async def test_a_token_guards_every_route_but_health():
    with bundled_server("--token-env=SECRET", env={"SECRET": "sesame"}) as server, httpx.Client(trust_env=False) as web:
        assert web.get(f"{server.url}/health").status_code == 200
        for route in ("/schema", "/state", "/docs", "/openapi.json", "/health/../schema"):
            assert web.get(server.url + route, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert web.post(f"{server.url}/reset").status_code == 401
        with pytest.raises(InvalidStatus, match="401"):
            await socket_to(server.url)
        async with socket_to(server.url, additional_headers={"Authorization": "Bearer sesame"}) as socket:
            assert "observation" in await ask(socket, RESET)


@pytest.mark.slow
async def test_dead_and_idle_clients_give_their_slot_back():
    with bundled_server("--max-sessions=1", "--workers=2", "--idle-timeout=1") as server:
        async with socket_to(server.url) as idle:
            await ask(idle, RESET)
            assert not any([await is_admitted(server.url) for _ in range(6)])  # whichever worker answers
            await idle.wait_closed()
            assert "No message for 1 s" in idle.close_reason
        await asyncio.sleep(0.1)
        dead = await socket_to(server.url)
        assert "observation" in await ask(dead, RESET)
        dead.transport.abort()
        await asyncio.sleep(0.2)
        assert await is_admitted(server.url)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
async def test_sigterm_lets_episodes_finish(workers):
    with bundled_server(f"--workers={workers}", "--drain-timeout=600") as server:
        async with socket_to(server.url) as socket:
            await ask(socket, {"type": "reset", "data": {"seed": 1, "max_steps": 2}})
            server.process.send_signal(signal.SIGTERM)
            await asyncio.sleep(0.5)
            with pytest.raises(InvalidStatus, match="503"):
                await socket_to(server.url)
            assert [(await ask(socket, STEP))["done"] for _ in range(2)] == [False, True]
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_server():
    with bundled_server("--workers=2") as server:
        workers = psutil.Process(server.process.pid).children()
    assert len(workers) == 2
    wait_until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers), 30)


@pytest.mark.parametrize(("flags", "warns"), [([], False), (["--host=0.0.0.0"], True)])
@pytest.mark.slow
def test_it_listens_on_loopback_and_warns_beyond_it(flags, warns):
    command = [sys.executable, "-m", "minigrid_agentloop", "serve", "--port=0", "--stop-with-stdin", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first_line = process.stdout.readline()
        _, errors = process.communicate(timeout=30)
    assert (b"Warning" in errors) == warns
    assert (b"http://127.0.0.1:" in first_line) != warns
