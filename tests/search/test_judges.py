"""Reward models, and a chat API as the policy, the judge or the teacher."""

import asyncio
import time
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from files import read_rows, write_rows
from searching import chat_server
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import ramet
from ramet import Episode, Task, Turn
from ramet.config.schema import Config
from ramet.runtime.registry.rewards import named_reward

REPLIES = ["hello", "the answer is four and two plus two", "so"]


def classifier(folder, kind, labels):
    words = tiny.tokenizer()
    words.save_pretrained(folder)
    config = tiny.module(vocab_size=len(words), num_labels=labels).config
    (module := kind.from_config(config).eval()).save_pretrained(folder)
    return words, module


def scores(spec, episodes, **options):
    reward, batches = named_reward("--rank-by", spec, Config(**options), {}), []
    reward.module.register_forward_hook(lambda *call: batches.append(1))

    async def run():
        return await asyncio.gather(*(reward(Task("t"), episode) for episode in episodes))

    return asyncio.run(run()), len(batches)


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_scores_a_batch_as_it_scores_each_alone(tmp_path, labels):
    words, module = classifier(tmp_path, AutoModelForSequenceClassification, labels)
    chats = [
        [{"role": "user", "content": "what"}, {"role": "assistant", "content": r}] for r in REPLIES
    ]
    options = {"dtype": "float32", "judge": {"threshold": 0.4}}
    ours, batches = scores(f"classifier:{tmp_path}", map(Episode.of, chats), **options)
    for score, chat in zip(ours, chats, strict=True):
        logits = module(**words.apply_chat_template(chat, return_tensors="pt")).logits[0]
        expected = (logits.sigmoid()[0] if labels == 1 else logits.softmax(0)[1]).item()
        assert (score.value, score.success) == (pytest.approx(expected, abs=1e-4), expected >= 0.4)
    assert batches == 1


def test_a_step_model_scores_the_last_step_at_its_end(tmp_path):
    words, module = classifier(tmp_path, AutoModelForTokenClassification, 2)
    turns = [
        Turn(message={"role": "assistant", "content": f"{r};;"}, finish="pause") for r in REPLIES
    ]
    turns[0].inputs = [{"role": "user", "content": "what"}]
    episodes = [Episode.along(turns[: n + 1]) for n in range(3)]
    ours, _ = scores(f"steps:{tmp_path}", episodes, dtype="float32", step_separator=";;")
    ids, ends = words.encode("what"), []
    for reply in REPLIES:
        ids += words.encode(reply) + words.encode("\n")
        ends.append(len(ids) - 1)
    expected = module(torch.tensor([ids])).logits[0, ends].softmax(-1)[:, 1]
    assert [score.value for score in ours] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_model_with_no_classifier_head_is_refused(model_folder):
    with pytest.raises(ramet.InputError, match="no such classifier"):
        named_reward("--rank-by", f"classifier:{model_folder}", Config(), {})


@pytest.fixture
def hosted(command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    write_rows("sums.jsonl", [{"question": f"{n} + 1", "answer": n + 1} for n in range(4)])

    def run(url, extra, verb="sample"):
        line = f"{verb} --engine openai --base-url {url} --model big --data sums.jsonl"
        return command(f"{line} --reward gsm8k --group-size 3 {extra} --json")

    return run


def right(request):
    return int(request["messages"][0]["content"].split()[0]) + 1


def test_a_teachers_reasoning_is_kept_and_its_key_is_in_no_file(hosted, command):
    with chat_server(lambda r: {"content": f"#### {right(r)}", "reasoning_content": "Add."}) as (
        url,
        seen,
    ):
        summary = hosted(url, "--out run").json()
        assert hosted(url, "--out measured", "eval").json()["success"] == 1
    assert (summary["episodes"], summary["solved"], summary["tokens_sampled"]) == (12, 1, 36)
    assert (
        len({request["seed"] for request in seen[:12]}) == 12
        and seen[0]["key"] == "Bearer sk-secret"
    )
    command("export run --format sft --json").json()
    assert read_rows("run/sft.jsonl")[0]["messages"][1]["content"] == "<think>Add.</think>#### 1"
    assert not any(b"sk-secret" in f.read_bytes() for f in Path().rglob("*") if f.is_file())
    assert "cannot be trained" in hosted(url, "", "train").refusal()


def test_a_reply_lost_to_reasoning_is_truncated_and_empty(hosted):
    with chat_server(lambda request: {"content": None, "finish_reason": "length"}) as (url, _):
        hosted(url, "--out run").json()
    assert {(e.status, e.reply) for t in ramet.read_trees("run") for e in t.episodes()} == {
        ("truncated", "")
    }


def test_busy_servers_are_retried_and_a_task_that_still_fails_is_recorded(hosted):
    tries = Counter()

    def answer(request):
        tries[request["seed"]] += 1
        if right(request) == 2:
            return 500, {"error": "broken, sk-secret"}
        return (429, {"error": "busy"}) if tries[request["seed"]] < 3 else f"#### {right(request)}"

    with chat_server(answer) as (url, _):
        outcome = hosted(url, "--out run --api.retries 2")
    summary = outcome.json()
    assert [summary[n] for n in ("tasks", "tasks_failed", "failed", "success", "solved")] == [
        4,
        1,
        3,
        1,
        1,
    ]
    assert "broken, [key]" in outcome.err
    assert "sk-secret" not in outcome.err + Path("run/trees/samples.jsonl").read_text()


def test_a_server_that_always_refuses_stops_the_run_with_its_cause(hosted):
    with chat_server(lambda request: (404, {"error": "no such model"})) as (url, _):
        assert "no such model" in hosted(url, "--out run").refusal()
    assert not Path("run").exists()
    assert "give it whole" in hosted("localhost:8000", "").refusal()
    assert "pass" not in hosted("http://me:pass@127.0.0.1/v1", "").refusal()


def test_steps_over_an_api_follow_a_turn_that_asks_to_continue(hosted):
    def answer(request):
        return "So x is seven" if len(request["messages"]) == 1 else f"#### {right(request)}"

    with chat_server(answer) as (url, seen):
        extra = "--search mcts --step-separator '<|end|>' --limit 1 --out run"
        assert hosted(url, extra).json()["stops"] == {"exhausted": 1}
    assert [m["content"] for m in seen[-1]["messages"]] == [
        "0 + 1",
        "So x is seven<|end|>",
        "Continue.",
    ]
    (tree,) = ramet.read_trees("run")
    assert (tree.episodes()[0].reply, tree.tokens) == ("So x is seven<|end|>#### 1", 8 * 3)


def test_votes_judges_and_verdicts_each_pick_their_own_and_stored_samples_are_ranked_again(
    hosted, command
):
    calls = Counter()

    def answer(request):
        if request["model"] == "wise":
            return "Score: 9" if "Sure" in request["messages"][0]["content"] else "Score: 2"
        calls[right(request)] += 1
        return [f"Sure. #### {right(request)}", "#### 77", "It is 77.0"][calls[right(request)] % 3]

    with chat_server(answer) as (url, seen):
        voted = hosted(url, "--search majority --out run")
        assert (voted.json()["chosen_success"], voted.json()["solved"]) == (0, 1)
        again = "sample --stored run --search best-of-n --json"
        judged = command(f"{again} --rank-by judge:wise --keep-best 2")
        assert [request["model"] for request in seen] == ["big"] * 12 + ["wise"] * 12
    assert [judged.json()[n] for n in ("chosen_success", "kept", "sees_verdicts")] == [1, 8, False]
    by_gold = command(again)
    assert by_gold.json()["sees_verdicts"] and "data making" in by_gold.err
    assert "data making" not in voted.err + judged.err
    assert command(f"{again} --drop-easy 0.3").json()["kept"] == 0
    assert command(f"{again} --drop-easy 0.4").json()["kept"] == 4


def test_requests_keep_to_their_limit(hosted):
    active, peak = [], []

    def answer(request):
        active.append(1)
        peak.append(len(active))
        time.sleep(0.05)
        return active.pop() and "1"

    with chat_server(answer) as (url, _):
        hosted(url, "--api.concurrency 3").json()
    assert max(peak) == 3
