import asyncio
import base64
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from huggingface_hub import hf_hub_download

from minigrid_agentloop.client.remote import EnvServer
from minigrid_agentloop.episode.play import Rules, play
from minigrid_agentloop.episode.types import Task
from minigrid_agentloop.errors import RunError
from minigrid_agentloop.evaluation.players import open_policy
from minigrid_agentloop.evaluation.setup import Player
from minigrid_agentloop.policies.openai import OpenAiPolicy
from tests.conftest import SMOLLM
from tests.support.commands import evaluate
from tests.support.playing import TASK, Slides, make_rules, make_settings, play_on
from tests.support.servers import Server, running


def says(content, finish_reason="stop"):
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}, {}


def refuses(param, code):
    return 400, {"error": {"message": "Not with this model.", "param": param, "code": code}}, {}


@contextmanager
def endpoint(*script):
    """Gives its answers in turn, then the last one for ever. "hang" gives none, and "trickle" only blank lines."""
    requests, closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers, asked))
            answer = script[min(len(requests), len(script)) - 1]
            if answer == "hang":
                closing.wait()
                return
            if answer == "trickle":
                self.send_response(200)
                self.end_headers()
                with suppress(OSError):
                    while not closing.wait(0.01):
                        self.wfile.write(b"\n")
                return
            status, body, headers = answer(asked) if callable(answer) else answer
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(json.dumps(body).encode() if body else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            closing.set()
            server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """What the package would have slept."""
    asked, sleep = [], anyio.sleep

    async def note(seconds, *rest):
        asked.extend([seconds] if seconds else [])
        return await sleep(0, *rest)

    monkeypatch.setattr(anyio, "sleep", note)
    return asked


def policy_for(url, key="sesame", **options):
    return OpenAiPolicy("m", key, make_settings(eval={"base_url": url, **options}), print)


async def play_against(url, texts="a", **options):
    async with policy_for(url, **options) as policy:
        return await play(TASK, Slides(texts), policy, make_rules())


async def test_it_backs_off_and_honours_retry_after(pauses):
    later = format_datetime(datetime.now(UTC) + timedelta(seconds=110), usegmt=True)
    script = [
        (429, {}, {"Retry-After": "17"}),
        (429, {}, {"Retry-After": later}),
        (503, {}, {}),
        (500, {}, {}),
        says("done"),
    ]
    with endpoint(*script) as (url, requests):
        episode = await play_against(url)
    assert episode.success and len(requests) == 5
    assert pauses[0] == pytest.approx(17, abs=1) and pauses[1] > pauses[3] > pauses[2]
    path, headers, body = requests[-1]
    assert (path, headers["Authorization"], body["model"]) == ("/v1/chat/completions", "Bearer sesame", "m")
    assert body["messages"][-1] == {"role": "user", "content": "Mission: see them all\na"}


async def test_an_empty_reply_costs_a_turn_but_an_empty_answer_is_asked_again(pauses):
    with endpoint(says(""), says(None, "length"), (200, None, {}), (200, {"choices": []}, {}), says("done")) as (
        url,
        _,
    ):
        episode = await play_against(url, "abc")
    assert [(turn.readable, turn.reply.cut_off) for turn in episode.turns] == [
        (False, False),
        (False, True),
        (True, False),
    ]


@pytest.mark.parametrize(
    "answer",
    [
        (503, {}, {}),
        *(says("done", reason) for reason in ("abort", "content_filter")),
        says(None),
        says("", "tool_calls"),
        (200, {"choices": []}, {}),
        (200, {"choices": [{"message": {}}]}, {}),
        (200, {"choices": [{"message": {"content": None, "refusal": "No."}}]}, {}),
        (200, {"choices": [{"message": {"content": "done"}, "error": {"code": 502}}]}, {}),
    ],
)
async def test_an_endpoint_that_keeps_failing_gives_an_error_and_no_score(pauses, answer):
    with endpoint(answer) as (url, requests):
        episode = await play_against(url, retries=2)
    assert episode.error and episode.reward is None and len(requests) == 3


async def test_a_sound_reply_with_no_count_is_played_and_an_address_needs_no_scheme():
    answer = says("done")
    answer[1]["usage"]["prompt_tokens"] = None
    with endpoint(answer) as (url, _):
        (turn,) = (await play_against(url.removeprefix("http://"))).turns
    assert (turn.readable, turn.reply.usage) == (True, None)


async def test_the_history_holds_answers_alone_and_no_blank_message():
    with endpoint(says(""), says("<think>Hm.</think>drop"), says("Hm.</think>toggle"), says("done")) as (url, requests):
        episode = await play_against(url, ["a", "", "c", "d"])
    messages = [message["content"] for message in requests[-1][2]["messages"]]
    assert messages[2::2] == ["(nothing)", "drop", "toggle"] and all(messages) and "Hm." in episode.turns[1].reply.text


@pytest.mark.parametrize(("window", "limit"), [(3000, 24), (4096, None), (1024, None)])
async def test_a_window_that_is_set_to_the_endpoints_own_is_never_overrun(server_url, tokenizers, window, limit):
    used = []

    def counting(body):
        text = tokenizers["smollm2"].apply_chat_template(body["messages"], tokenize=False, add_generation_prompt=True)
        answer = says("turn left")
        answer[1]["usage"]["prompt_tokens"] = len(tokenizers["smollm2"].encode(text))
        used.append(answer[1]["usage"]["prompt_tokens"] + body["max_tokens"])
        return answer

    with endpoint(counting) as (url, _):
        settings = make_settings(
            context={"max_tokens": window},
            prompt={"max_reply_tokens": limit},
            eval={"policy": "openai", "base_url": url},
        )
        opened = open_policy(Player("m", "API", "m"), settings, print)
        async with opened as (policy, rules), EnvServer(server_url, settings.env) as server:
            await play_on(server, Task("GoToLocal", 1), rules, policy)
    assert len(used) == 64 and 0.8 * window < max(used) <= window


async def test_a_key_is_masked_however_it_is_escaped():
    with endpoint((400, {"error": r"bad se\/same, se%2fsame, se\u002Fsame and se&#x2F;same"}, {})) as (url, _):
        error = (await play_against(url, key="se/same")).error
    assert error.count("***") == 4 and "same" not in error


async def test_a_retry_after_of_an_hour_is_not_waited_for():
    with endpoint((429, {}, {"Retry-After": "3600"})) as (url, requests):
        assert "HTTP 429" in (await play_against(url)).error and len(requests) == 1


@pytest.mark.parametrize("answer", ["hang", "trickle"])
async def test_a_hang_is_retried_and_then_an_error(pauses, answer):
    with endpoint(answer) as (url, _):
        episode = await play_against(url, request_timeout=0.1, retries=1)
    assert episode.reward is None and "failed 2 times; the last time: no answer within 0.1 s" in episode.error


async def test_a_refused_key_stops_everything_and_is_not_repeated():
    with endpoint((400, {"error": "bad sesame"}, {}), (401, {}, {})) as (url, _):
        assert "bad ***" in (await play_against(url)).error
        with pytest.raises(RunError, match="OPENAI_API_KEY"):
            await play_against(url)


@pytest.mark.parametrize("status", [307, 403, 404])
async def test_a_wrong_address_stops_everything(status):
    with endpoint((status, {"error": "sesame"}, {"Location": "/elsewhere"})) as (url, requests):
        with pytest.raises(RunError) as refusal:
            await play_against(f"{url}/chat/completions/")
        assert [path for path, _, _ in requests] == ["/v1/chat/completions"] and "sesame" not in str(refusal.value)


@pytest.mark.parametrize("code", ["unsupported_value", "unsupported_parameter"])
async def test_a_reasoning_model_needs_no_setting_and_warns_once(capsys, code):
    def reasoner(body):
        if "max_tokens" in body:
            return refuses("max_tokens", "unsupported_parameter")
        return refuses("temperature", code) if "temperature" in body else says("done")

    with endpoint(reasoner) as (url, requests):
        async with policy_for(url, retries=0) as policy:
            episodes = await asyncio.gather(*(play(TASK, Slides("a"), policy, make_rules()) for _ in range(4)))
            requests.clear()
            await play(TASK, Slides("a"), policy, make_rules())
    ((_, _, body),) = requests
    assert all(episode.success for episode in episodes) and body["max_completion_tokens"] == 2048
    assert capsys.readouterr().out.count("refuses temperature") == 1 and policy.refused == {"eval.temperature"}


@pytest.mark.parametrize(("code", "count"), [("invalid_value", 1), ("unsupported_parameter", 2)])
async def test_a_refusal_that_adapting_cannot_mend_is_an_error(code, count):
    with endpoint(refuses("max_tokens", code)) as (url, requests):
        assert "HTTP 400" in (await play_against(url)).error and len(requests) == count


async def test_request_args_add_fields_and_take_them_out():
    with endpoint(says("done")) as (url, requests):
        await play_against(url, request_args={"temperature": None, "top_k": 3})
    assert requests[0][2] | {"messages": []} == {"model": "m", "max_tokens": 2048, "top_k": 3, "messages": []}


@pytest.mark.parametrize("key", [None, "sesame"])
async def test_nothing_comes_from_other_variables_and_loopback_takes_no_proxy(monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer private\nX-Team: private")
    with endpoint(says("done")) as (url, requests), endpoint(says("done")) as (elsewhere, strays):
        for name in ("OPENAI_BASE_URL", "http_proxy"):
            monkeypatch.setenv(name, elsewhere)
        monkeypatch.setenv("no_proxy", "")
        await play_against(url, key=key)
    ((_, headers, _),) = requests
    assert headers["Authorization"] == (key and f"Bearer {key}") and "private" not in str(headers) and not strays
    assert headers["Content-Type"] == "application/json"


def test_other_policies_do_not_import_openai():
    code = "import sys, minigrid_agentloop.cli.main, minigrid_agentloop.cli.eval; assert 'openai' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_errors_are_counted_apart_fail_the_command_and_are_played_again(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame-4711")
    with endpoint((400, {}, {}), says("turn left")) as (url, _):
        overrides = [
            f"minigrid.eval={{policy:openai,model:m,episodes:3,base_url:'{url}'}}",
            "minigrid.episode.max_turns=2",
        ]
        levels, _ = evaluate(tmp_path, *overrides, status=1)
        assert [levels["GoToRedBall"][key] for key in ("episodes", "errors", "reply_tokens")] == [3, 1, 4]
        levels, episodes = evaluate(tmp_path, *overrides)
    assert (levels["GoToRedBall"]["errors"], len(episodes)) == (0, 3)
    assert not any(b"sesame-4711" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.long
def test_a_real_endpoint_replies_as_the_same_model_does_in_process(tmp_path, smollm_folder):
    hf_hub_download(SMOLLM, "model.safetensors")  # into the same folder
    model = smollm_folder
    shared = [f"minigrid.eval.model={model}", "minigrid.eval.episodes=2", "minigrid.episode.max_turns=2"]
    shared += ["minigrid.prompt.max_reply_tokens=8", "minigrid.eval.concurrency=1"]
    serve = ["-m", "transformers.cli.transformers", "serve", str(model), "--host=127.0.0.1", "--dtype=float32"]
    with running(Server(serve, {"HF_HUB_OFFLINE": "1"})) as server:
        _, remote = evaluate(
            tmp_path / "api", *shared, "minigrid.eval.policy=openai", f"minigrid.eval.base_url={server.url}/v1"
        )
    _, local = evaluate(tmp_path / "hf", *shared)
    replies = [[episode["turns"][0]["reply"].strip() for episode in episodes] for episodes in (remote, local)]
    assert replies[0] == replies[1] and all(replies[0])
    assert all(episode["prompt_tokens"] > 400 and episode["reply_tokens"] for episode in remote)


def calls(*functions):
    message = {"tool_calls": [{"id": "theirs", "type": "function", "function": each} for each in functions]}
    return 200, {"choices": [{"message": message, "finish_reason": "tool_calls"}]}, {}


async def test_tools_go_by_the_apis_own_fields_and_a_picture_follows_its_result(server_url):
    left = {"name": "turn_left", "arguments": ""}
    script = [calls(left), calls({"name": "fly", "arguments": {}}), calls(left, left), says("turn left"), calls(left)]
    with endpoint(*script) as (url, requests):
        settings = make_settings(
            eval={"base_url": url}, prompt={"format": "tool"}, env={"view": "text+image"}, episode={"max_turns": 5}
        )
        async with OpenAiPolicy("m", None, settings, print) as policy, EnvServer(server_url, settings.env) as server:
            episode = await play_on(server, TASK, Rules.from_settings(settings), policy)
    assert [turn.readable for turn in episode.turns] == [True, False, False, False, True]
    body = requests[-1][2]
    assert [tool["function"]["name"] for tool in body["tools"]][:2] == ["turn_left", "turn_right"]
    roles = "system user assistant tool user assistant tool user assistant user assistant user"
    assert [message["role"] for message in body["messages"]] == roles.split()
    _, first, call, result, picture, *_ = body["messages"]
    assert result["tool_call_id"] == call["tool_calls"][0]["id"] and result["content"] == episode.turns[1].observation
    assert [part["type"] for part in first["content"] + picture["content"]] == ["image_url", "text", "image_url"]
    assert base64.b64decode(picture["content"][0]["image_url"]["url"].partition(",")[2]) == episode.turns[1].picture
