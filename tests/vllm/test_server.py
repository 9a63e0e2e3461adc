"""A real `tvai-mca serve` process, on the loopback address."""

import asyncio
import base64
import io
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from tests.vllm import checkpoints
from tests.vllm.engines import CONTRAST, OFF, Ask, expected, mixed, tables
from tvai_mca import Settings

BAD = [
    {"tvai_alpha": "high"},
    {"tvai_gamma": 1e30},
    {"tvai_alfa": 1},
    {"tvai_positions": "manhattan"},
    {"tvai_preset": __file__},
    {"tvai_preset": "smolvlm-256m"},
    {"tvai_preset": "vcd"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.save("llava", tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """It has 17 pages of 16 keys, and a request takes up to 8."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "table.json").write_text(json.dumps(Settings(gains=tables()["gains"]).to_json()))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"""-m tvai_mca.cli serve {model} --port {port} --preset {folder / "table.json"}
        --dtype float32 --enforce-eager --max-model-len 128 --max-num-seqs 12 --block-size 16
        --num-gpu-blocks-override 18 --kv-cache-memory-bytes 67108864 --max-num-batched-tokens 50
        --kernel-config.enable_jit_warmup false --async-scheduling --served-model-name tiny"""
    with (folder / "log").open("w") as log:
        left_to_serve = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")
        options = {"env": {k: x for k, x in os.environ.items() if k not in left_to_serve}}
        options |= {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *command.split()], **options)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False
        ) as client:
            wait_for(lambda: process.poll() is not None or is_up(client))
            assert process.poll() is None, (folder / "log").read_text()[-4000:]
            client.process = psutil.Process(process.pid)
            yield client
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(condition):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def is_up(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def metric(server, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (.*)$", server.get("/metrics").text, re.M)[1])


def as_url(image):
    image.save(file := io.BytesIO(), "png")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def body(own, **more):
    fields = {"model": "tiny", "messages": own.messages(as_url), "max_tokens": own.tokens}
    fields |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return fields | {"vllm_xargs": own.extra_args} | more


def chat(server, own, **more):
    return server.post("/v1/chat/completions", json=body(own, **more))


def tokens_of(response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"].startswith("application/json"):
        return response.json()["choices"][0]["token_ids"]
    events = re.findall(r"^data: ({.*)$", response.text, re.M)
    return [t for event in events for t in json.loads(event)["choices"][0].get("token_ids") or ()]


def test_it_listens_on_the_loopback_address_only(server):
    processes = [server.process, *server.process.children(recursive=True)]
    sockets = [own for process in processes for own in process.net_connections()]
    assert {own.laddr.ip for own in sockets if own.status == "LISTEN"} == {"127.0.0.1"}


def test_it_answers_as_transformers_does(server, model):
    settings = {"preset": "off", "gains": tables()["gains"]}
    for own in mixed(4)[:3]:
        tokens = expected(model, own, settings)[1]
        assert tokens_of(chat(server, own)) == tokens_of(chat(server, own, stream=True)) == tokens


def test_a_bad_request_gets_400_and_its_picture_can_be_sent_again(server, model):
    own = Ask((99, "Well?"), CONTRAST | OFF, 3)
    refusals = [chat(server, own, vllm_xargs=bad) for bad in BAD]
    refusals += [chat(server, own, use_beam_search=True), chat(server, own, max_tokens=60)]
    refusals += [chat(server, own, max_tokens=60, stream=True)]
    assert [response.status_code for response in refusals] == [400] * len(refusals)
    assert "tvai_alpha must be a finite number" in refusals[0].json()["error"]["message"]
    assert "each new token takes two" in refusals[-2].text
    assert tokens_of(chat(server, own)) == expected(model, own)[1]
    unbounded = chat(server, own, max_tokens=None).json()["usage"]
    assert unbounded["completion_tokens"] == (128 - unbounded["prompt_tokens"] + 1) // 2


def test_under_load_every_answer_equals_its_solo_run(server):
    """200 requests at once. One in ten is invalid, and one in ten hangs up halfway."""
    rng = random.Random(0)
    asks = [own._replace(tokens=tokens) for own in mixed() for tokens in (3, 14)]
    solo = [tokens_of(chat(server, own)) for own in asks]
    preempted = metric(server, "num_preemptions_total")

    async def send(client, url, number, which, stream):
        request = body(asks[which], stream=stream)
        if number % 10 == 3:
            response = await client.post(url, json=request | {"vllm_xargs": rng.choice(BAD)})
            assert response.status_code == 400
        elif number % 10 == 7:
            async with client.stream(
                "POST", url, json=request | {"stream": True, "max_tokens": 20}
            ) as open_:
                assert "choices" in await anext(open_.aiter_lines())
        else:
            assert tokens_of(await client.post(url, json=request)) == solo[which]

    async def load():
        url, limits = server.base_url.join("/v1/chat/completions"), httpx.Limits()
        async with httpx.AsyncClient(timeout=600, limits=limits, trust_env=False) as client:
            drawn = [(rng.randrange(len(asks)), rng.random() < 0.5) for _ in range(200)]
            await asyncio.gather(*(send(client, url, n, *own) for n, own in enumerate(drawn)))

    asyncio.run(load())
    assert metric(server, "num_preemptions_total") > preempted
    wait_for(lambda: metric(server, "num_requests_running") == 0)
    assert metric(server, "kv_cache_usage_perc") == metric(server, "num_requests_waiting") == 0
