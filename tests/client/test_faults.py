import asyncio
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from minigrid_agentloop import StopReason, Task
from minigrid_agentloop.client.errors import ServerDown, Unauthorized
from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.policies.random import RandomPolicy
from tests.support.playing import TASK, make_rules, make_settings, play_on
from tests.support.proxy import Proxy
from tests.support.servers import bundled_server, free_port, other_server

RULES = make_rules(episode={"max_turns": 10})


def client(url, **env):
    return EnvServer(url, make_settings(env=env).env)


def port_of(url):
    return int(url.rpartition(":")[2])


async def play_all(url, tasks, at_once=1000, on_finish=lambda: None, **env):
    limit = asyncio.Semaphore(at_once)

    async def play_one(server, task):
        async with limit:
            episode = await play_on(server, task, RULES)
        on_finish()
        return episode

    async with client(url, **env) as server:
        return await asyncio.gather(*(play_one(server, task) for task in tasks))


def once_at_step(step, fate):
    fates = iter([fate])
    return lambda data: next(fates, "pass") if f'"step_idx":{step},'.encode() in data else "pass"


class Interrupted(RandomPolicy):
    """Random play, with something happening while its third reply is being made."""

    def __init__(self, event):
        super().__init__(RULES.prompt_format, 0)
        self._event, self._turns = event, itertools.count(1)

    async def reply(self, prompt):
        if next(self._turns) == 3:
            await self._event()
        return await super().reply(prompt)


@pytest.mark.parametrize("fate", ["cut", "stall", 0.7], ids=["cut", "stall", "late-reply"])
async def test_a_fault_changes_nothing(server_url, fate):
    async with Proxy(port_of(server_url), once_at_step(3, fate)) as proxy:
        assert await play_all(proxy.url, [TASK], call_timeout=0.5) == await play_all(server_url, [TASK])
    assert proxy.counts["sockets"] == 2


async def test_a_server_that_never_answers_a_step_makes_an_error_and_no_reward(server_url):
    async with Proxy(port_of(server_url), lambda data: "stall" if b'"step_idx":2,' in data else "pass") as proxy:
        async with client(proxy.url, call_timeout=30) as server:
            episode = await play_on(server, TASK, make_rules(episode={"timeout": 0.3}))
        assert (episode.stop_reason, episode.reward) == (StopReason.ERROR, None)


@pytest.mark.slow
async def test_a_step_that_always_breaks_the_connection_is_given_up(server_url):
    async with Proxy(port_of(server_url), lambda data: "cut" if b'"step_idx":2,' in data else "pass") as proxy:
        (episode,) = await play_all(proxy.url, [TASK])
    assert episode.reward is None and "8 connections in a row" in episode.error


@pytest.mark.slow
async def test_an_episode_outlives_a_restart_and_being_dropped_as_idle(server_url):
    (expected,) = await play_all(server_url, [TASK])
    with bundled_server("--idle-timeout=0.3") as process:

        async def restart():
            process.kill()
            await asyncio.to_thread(process.start)

        async with client(process.url) as server:
            assert await play_on(server, TASK, RULES, Interrupted(restart)) == expected
            assert await play_on(server, TASK, RULES, Interrupted(lambda: asyncio.sleep(0.6))) == expected


@pytest.mark.slow
async def test_a_generation_longer_than_the_ping_timeout_keeps_its_socket():
    with other_server("grid", "--ping-seconds=2") as process:
        async with Proxy(process.port) as proxy, client(proxy.url, call_timeout=5) as server:
            episode = await play_on(server, TASK, RULES, Interrupted(lambda: asyncio.sleep(8)))
    assert episode.error is None and proxy.counts["sockets"] == 1


@pytest.mark.slow
async def test_a_replay_that_differs_is_an_error():
    with other_server("grid", "--ignore=seed") as process:
        answers = itertools.count()
        async with Proxy(
            process.port, lambda data: "cut" if b'"mission":"' in data and next(answers) == 1 else "pass"
        ) as proxy:
            (episode,) = await play_all(proxy.url, [TASK])
    assert episode.reward is None and "led to something else" in episode.error


@pytest.mark.slow
async def test_a_server_that_stays_down_stops_every_episode():
    with bundled_server() as process:
        async with client(process.url, outage_timeout=0.3) as server:
            await server.wake()
            process.kill()
            results = await asyncio.gather(*(play_on(server, TASK, RULES) for _ in range(20)), return_exceptions=True)
    assert all(isinstance(result, ServerDown) and process.url in str(result) for result in results)


async def test_a_server_that_was_never_up():
    with pytest.raises(ServerDown, match=r"unreachable for 0\.2 s"):
        await play_all(f"127.0.0.1:{free_port()}", [TASK], outage_timeout=0.2)


async def test_it_waits_for_a_sleeping_space_behind_a_path_prefix(server_url):
    asleep = [b"503 Service Unavailable", b"404 Not Found", b"200 OK"]

    async def front(reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        if asleep or not request.startswith(b"GET /my/env/"):
            writer.write(b"HTTP/1.1 %b\r\nContent-Length: 6\r\n\r\n<html>" % (asleep.pop(0) if asleep else b"404 No"))
        else:
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port_of(server_url))
            inner_writer.write(request.replace(b"/my/env/", b"/", 1))
            await asyncio.gather(relay(reader, inner_writer), relay(inner_reader, writer))
        writer.close()

    async def relay(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async with await asyncio.start_server(front, "127.0.0.1", 0) as space:
        url = f"127.0.0.1:{space.sockets[0].getsockname()[1]}/my/env/"
        assert await play_all(url, [TASK], outage_timeout=30) == await play_all(server_url, [TASK])
    assert not asleep


@pytest.mark.slow
async def test_256_episodes_over_four_workers_queue_for_two_sessions():
    tasks = [Task("GoToObj", seed) for seed in range(256)]
    with other_server("grid", "--max-sessions=2") as process, ThreadPoolExecutor(4) as workers:
        async with Proxy(process.port) as proxy:
            loop = asyncio.get_running_loop()
            shares = [loop.run_in_executor(workers, asyncio.run, play_all(proxy.url, tasks[i::4])) for i in range(4)]
            episodes = [episode for share in await asyncio.gather(*shares) for episode in share]
    assert [episode.error for episode in episodes] == [None] * 256


async def test_connections_are_reused(server_url):
    async with Proxy(port_of(server_url)) as proxy:
        await play_all(proxy.url, [Task("GoToObj", seed) for seed in range(30)], at_once=3)
    assert proxy.counts["sockets"] == 3


@pytest.mark.slow
async def test_a_wrong_token_and_a_server_that_stays_full_are_fatal(monkeypatch):
    monkeypatch.setenv("SECRET", "sesame")
    with bundled_server("--token-env=SECRET", "--max-sessions=1") as process:
        with pytest.raises(Unauthorized, match="token_env"):
            await play_all(process.url, [TASK])
        async with client(process.url, token_env="SECRET") as holder:
            with holder.environment() as env, pytest.raises(ServerDown, match="no free session"):
                await env.reset(TASK)
                await play_all(process.url, [TASK], token_env="SECRET", queue_timeout=0.2)


@pytest.mark.slow
@pytest.mark.long
async def test_400_episodes_through_faults_and_restarts_equal_a_clean_run():
    tasks = [Task(level, seed) for level in ("GoToLocal", "Dynamic-Obstacles-6x6") for seed in range(200)]
    chance, finished, restarts = random.Random(0), itertools.count(1), []

    def fate(_):
        return chance.choices(["pass", "cut", "stall", 0.05, 2.5], [980, 5, 2, 11, 2])[0]

    def restart_now_and_then():
        if next(finished) in (120, 280):
            process.kill()
            restarts.append(asyncio.create_task(asyncio.to_thread(process.start)))

    with bundled_server() as process:
        clean = await play_all(process.url, tasks, at_once=50)
        async with Proxy(process.port, fate) as proxy:
            faulty = await play_all(proxy.url, tasks, 50, restart_now_and_then, call_timeout=2)
        assert len(await asyncio.gather(*restarts)) == 2
    assert all(proxy.counts[kind] >= 1 for kind in ("cut", "stall", "delay")), proxy.counts
    assert faulty == clean and not any(episode.error for episode in clean)
