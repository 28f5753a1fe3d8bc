"""A key's own adapters, on a service that has no --loras."""

import asyncio
import hashlib
import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pytest
from safetensors.numpy import save

from harness.cluster import QUICK
from harness.waiting import until
from inkmill.client import APIError, AsyncClient
from tests.cli.calls import inkmill

LAYER = "transformer_blocks.0.attn.to_v"


def adapter(seed=0, rank=4, width=256, **metadata):
    random = np.random.default_rng(seed)
    shapes = {"A": (rank, width), "B": (width, rank)}
    factors = {f"{LAYER}.lora_{half}.weight": random.random(shapes[half], np.float32) / rank for half in "AB"}
    return save(factors, metadata)


def stored(service, customer):
    return service.redis.client.hget(f"inkmill:2:stored:{customer.owner}", "files")


def test_a_keys_adapter_serves_its_jobs_alone_and_goes_with_the_key(service, customer):
    job = {"loras": [{"name": "style"}], "seed": 1}
    whole_name = f"private/{customer.owner}/style"
    drawn = []
    for data in (adapter(rank=5000), adapter(1)):  # The first goes to S3 in several parts.
        customer.put("/v1/loras/style", content=data).raise_for_status()
        done = service.finish(service.submit(http=customer, **job))
        assert done["run"]["loras"] == {whole_name: hashlib.sha256(data).hexdigest()}
        assert int(stored(service, customer)) == len(data)
        drawn.append(service.download(done))
    assert drawn[0] != drawn[1]
    start = {"init_image": f"job:{done['id']}", "seed": 1}
    varied = [service.finish(service.submit(http=customer, **fields)) for fields in (start, start | job)]
    assert service.download(varied[0]) != service.download(varied[1])
    assert len(service.stored(f"loras/{customer.owner}/")) == 1
    assert customer.get("/v1/models").json()["data"][0]["loras"] == ["style"]
    with service.client(service.create_key()) as other:
        assert other.get("/v1/loras").json()["data"] == []
        assert other.delete("/v1/loras/style").status_code == 404
        for name in ("style", whole_name):
            assert service.post(other, loras=[{"name": name}]).json()["error"]["code"] == "unknown_lora"
    service.http.delete(f"/v1/keys/{customer.owner}?erase=true").raise_for_status()
    assert (service.stored(f"loras/{customer.owner}/"), stored(service, customer)) == ([], None)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_bad_file_is_refused_and_the_earlier_one_stays(service, customer, is_chunked):
    good = adapter()
    customer.put("/v1/loras/style", content=good).raise_for_status()
    slow = json.dumps({"lora_alpha": 1, "alpha_pattern": {"(.*)*x": 2}})
    bad = {
        "cut short": adapter(rank=8)[:-9],
        "past its last tensor": good + b"more",
        "pickle": b"PK\x03\x04" + bytes(99),
        "does not begin": b"",
        "fits no model": adapter(width=100),
        "plain names": adapter(lora_adapter_metadata=slow),
    }
    for words, data in bad.items():
        error = customer.put("/v1/loras/style", content=iter([data]) if is_chunked else data).json()["error"]
        assert (error["code"], words in error["message"]) == ("invalid_lora", True), error
    for name in (".a", "styles/ink"):
        assert customer.put(f"/v1/loras/{name}", content=good).json()["error"]["param"] == "name"
    assert [lora["bytes"] for lora in customer.get("/v1/loras").json()["data"]] == [len(good)]
    assert int(stored(service, customer)) == len(good)


def test_what_a_killed_api_left_of_an_upload_is_neither_counted_nor_kept(cluster, s3):
    def unfinished():
        prefix = cluster.settings["store"].rpartition("/")[2] + "/"
        found = s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix=prefix).get("Uploads", [])
        return sorted(upload["Key"].split("/")[-2] for upload in found)

    def counted(owner):
        return int(cluster.redis.client.hget(f"inkmill:2:stored:{owner}", "files") or 0)

    cluster.use_s3(s3)
    cluster.start_api()
    keys = {name: cluster.create_key() for name in ("erased", "replaced", "new")}
    owners = {name: key.split("_")[1] for name, key in keys.items()}
    small, large = adapter(), adapter(rank=5000)
    cluster.client(keys["replaced"]).put("/v1/loras/replaced", content=small).raise_for_status()
    with ExitStack() as connections:
        for name, key in keys.items():
            connection = connections.enter_context(closing(HTTPConnection("127.0.0.1", cluster.port)))
            headers = {"Authorization": f"Bearer {key}", "Content-Length": str(len(large))}
            connection.request("PUT", f"/v1/loras/{name}", large[:-1], headers)
        until(lambda: unfinished() == sorted(keys))
        cluster.api.kill()
    theirs = f"cluster-{cluster.port}/loras/theirs/1"
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=theirs)

    cluster.start_api()
    cluster.http.delete(f"/v1/keys/{owners['erased']}?erase=true").raise_for_status()
    assert (unfinished(), counted(owners["new"])) == (["new", "replaced", "theirs"], len(large))
    cluster.api.kill()
    cluster.start_api(sweep_seconds=0.1)
    until(lambda: [counted(owner) for owner in owners.values()] == [0, len(small), 0], 15)
    until(lambda: unfinished() == ["theirs"], 15)


@pytest.mark.anyio
async def test_the_async_client_uploads_an_adapter_in_pieces(service, tmp_path):
    file = tmp_path / "a.safetensors"
    file.write_bytes(adapter(rank=2000))
    (tmp_path / "unfit").write_bytes(adapter(rank=9000, width=100))
    async with AsyncClient(service.url, await asyncio.to_thread(service.create_key)) as client:
        kept = await client.upload_lora("a", file)
        with pytest.raises(APIError, match="fits no model"):
            await client.upload_lora("a", tmp_path / "unfit")
        assert (await client.loras(), kept.bytes) == ([kept], file.stat().st_size)
        job = await client.generate(QUICK | {"loras": [{"name": "a"}]})
    assert list(job.raw["run"]["loras"].values()) == [hashlib.sha256(file.read_bytes()).hexdigest()]


def test_the_commands_keep_adapters_within_the_keys_limit(service, tmp_path):
    file = tmp_path / "a.safetensors"
    file.write_bytes(adapter())
    key = service.create_key(max_stored_bytes=file.stat().st_size)

    def loras(*words):
        return inkmill(service, "loras", *words, key=key)

    assert [loras("add", "a", file).code for _ in range(2)] == [0, 0]
    assert "max_stored_bytes" in loras("add", "b", file).err
    assert (loras("delete", "a").code, loras("add", "b", file).code) == (0, 0)
    assert [lora["name"] for lora in json.loads(loras("list", "--json").out)] == ["b"]
