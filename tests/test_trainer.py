"""`ramet.Trainer`, against `ramet.train` and against plain torch."""

import asyncio
import gc
import weakref
from dataclasses import replace
from pathlib import Path

import letters
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ramet

CHATS = [{"prompt": f"hello {n}", "completion": "the answer is four"} for n in range(4)]


def alphabetic(task, episode):
    return sum(map(str.isalpha, episode.reply)) / max(len(episode.reply), 1)


@pytest.fixture
def options(here, model_folder):
    sizes = {"max_new_tokens": 4, "tasks_per_step": 4, "group_size": 4, "lr": 1e-2}
    return {"model": model_folder, "reward": alphabetic} | sizes


def weights(folder):
    return torch.cat([w.flatten() for w in load_file(next(folder.glob("*.safetensors"))).values()])


def gradient(trainer):
    return torch.cat([g.flatten() for g in trainer._context.learner.optimizer.gradients()]).clone()


def plain_logprobs(module, tree, index):
    ids, count = tree.sequence(index), len(tree.turns[index].sampled_ids)
    logits = module(torch.tensor([ids])).logits[0, -count - 1 : -1]
    return logits.log_softmax(-1)[range(count), ids[-count:]]


@pytest.mark.parametrize("budget", [5, 1000])
def test_the_reference_computes_what_all_prompts_begin_with_once(options, budget):
    plain, shared = AutoModelForCausalLM.from_pretrained(options["model"]), "hello there " * 6
    with ramet.Trainer(**options, kl=0.1, micro_batch_tokens=budget) as trainer:
        trainer.update(trainer.sample([{"prompt": "two"}]))
        learner = trainer._context.learner

        def computed(trees):
            before = learner.tokens_computed
            for tree, found in zip(trees, trainer.logprobs(trees, reference=True), strict=True):
                for index in range(len(tree.turns)):
                    expected = plain_logprobs(plain, tree, index).detach()
                    np.testing.assert_allclose(found[index], expected, atol=1e-4)
            return learner.tokens_computed - before

        trees = trainer.sample([{"prompt": shared + word} for word in ("two", "four")])
        assert computed(trees) >= computed(trees) + 12
        for prompt in (shared + "and " + shared, "hello you", shared):
            computed(trainer.sample([{"prompt": prompt}]))


@pytest.mark.parametrize(
    "more",
    [
        {"steps": 6, "lr_decay": 0.5, "warmup_steps": 2},
        {"steps": 2, "algorithm": "gspo", "kl": 0.1, "kl_target": 0.01, "lora_rank": 2},
        {"steps": 2, "algorithm": "ppo"},
    ],
)
def test_ones_own_loop_ends_with_the_weights_of_ramet_train(here, options, more):
    options |= {"data": letters.ROWS, "held_out": 4, "deterministic": True} | more
    summary = ramet.train(**options, out="run", quiet=True)
    with ramet.Trainer(**options) as trainer:
        first = weights(trainer.save("mine"))
        for tasks in trainer.batches():
            if more.get("algorithm") == "ppo":
                trainer.update(trainer.sample(tasks))
            else:
                trainer.forward_backward(trainer.sample(tasks))
                trainer.optim_step()
        assert trainer.evaluate()["reward"] == summary["eval_after"]["reward"]
        last = weights(trainer.save("mine"))
    assert torch.equal(last, weights(here / "run/model")) and not torch.equal(first, last)


def test_saved_state_goes_on_to_the_same_weights(options):
    def finish(trainer):
        for tasks in trainer.batches():
            trainer.update(trainer.sample(tasks))
            if trainer.step == 2:
                trainer.save_state("state")
        return weights(trainer.save("model"))

    options |= {"data": letters.ROWS, "steps": 4, "deterministic": True}
    with ramet.Trainer(**options) as whole, ramet.Trainer(**options) as second:
        expected = finish(whole)
        second.load_state("state")
        assert second.step == 2 and torch.equal(finish(second), expected)


def test_calls_add_up_and_equal_plain_torch(options, model_folder):
    module = AutoModelForCausalLM.from_pretrained(model_folder)
    with ramet.Trainer(**options | {"reward": None}) as trainer:
        first, second = (trainer.sample(letters.ROWS[:2], group_size=3) for _ in range(2))
        assert [len(tree.episodes()) for tree in first] == [3, 3] and first != second
        for trees, scale in ((first, 1.0), (second, -2.0)):
            given = [{n: scale * (n + 1) for n in range(3)}] * 2
            trainer.forward_backward(
                trees, advantages=given, loss=lambda t: -t.advantages * t.logprobs
            )
            terms = [a * plain_logprobs(module, t, n) for t in trees for n, a in given[0].items()]
            (-torch.cat(terms).mean()).backward()
        expected = torch.cat([weight.grad.flatten() for weight in module.parameters()])
        torch.testing.assert_close(gradient(trainer), expected, rtol=1e-3, atol=1e-5)
        norm = trainer.optim_step(lr=0.5)["grad_norm"]
        assert norm == pytest.approx(expected.norm().item(), rel=1e-4)
        # AdamW's first step moves a weight by the learning rate.
        moved = weights(trainer.save("model")) - weights(Path(model_folder))
        assert float(moved.abs().max()) == pytest.approx(0.5, rel=1e-3)


def test_log_probabilities_under_the_policy_the_reference_and_another_model(here, options):
    other = tiny.save(here / "other", seed=1)
    with ramet.Trainer(**options, kl=0.1) as trainer:
        trainer.update(trees := trainer.sample(letters.ROWS[:2]))
        folders = {"now": trainer.save("now"), "first": options["model"], "other": other}
        asks = {"now": {}, "first": {"reference": True}, "other": {"model": other}}
        for name, folder in folders.items():
            expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(folder), trees[1], 2)
            found = trainer.logprobs(trees, **asks[name])[1][2]
            assert found == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_ratio_over_episodes_is_against_the_weights_that_sampled_them(options):
    with ramet.Trainer(**options, algorithm="gspo") as trainer:
        trees = trainer.sample(letters.ROWS[:4])
        assert trainer.forward_backward(trees)["clip_share"] == 0
        trainer.optim_step()
        assert trainer.forward_backward(trees)["clip_share"] > 0.2


def test_supervised_data_has_the_plain_likelihood(options, model_folder):
    module = AutoModelForCausalLM.from_pretrained(model_folder)
    with ramet.Trainer(**options | {"max_new_tokens": 8}) as trainer:
        trees = trainer.demonstrations(CHATS)
        expected = -torch.cat([plain_logprobs(module, tree, 0) for tree in trees]).mean().item()
        loss = trainer.forward_backward(trees, algorithm="sft")["loss"]
        assert loss == pytest.approx(expected, rel=1e-4)
        for _ in range(30):
            trainer.optim_step()
            trainer.forward_backward(trees, algorithm="sft")
        trainer.optim_step()
        replies = [episode.reply for episode in trainer.sample(CHATS[:1])[0].episodes()]
    assert "the answer is four" in replies


@pytest.mark.parametrize("ids", [[], [7, 8, 9], [10**6]])
def test_a_tree_from_a_chat_api_or_another_vocabulary_is_rendered_from_its_text(options, ids):
    def turn(text, reward):
        reply, asked = (
            {"role": "assistant", "content": text},
            [{"role": "user", "content": "hello"}],
        )
        tokens = {"context_ids": ids, "sampled_ids": ids, "logprobs": [-1.0] * len(ids)}
        return ramet.Turn(
            inputs=asked, message=reply, status="done", score=ramet.Score(reward), **tokens
        )

    tree = ramet.Tree(ramet.Task("t", "hello"), [turn("two plus two", 1.0), turn("one word", 0.0)])
    with ramet.Trainer(**options) as trainer:
        before = trainer.logprobs([tree])[0]
        assert trainer.forward_backward([tree])["logprob_gap"] < 1e-5
        trainer.optim_step(1e-3)
        after = trainer.logprobs([tree])[0]
    assert after[0].sum() > before[0].sum() and after[1].sum() < before[1].sum()


def test_mistakes_are_named(here, options):
    (here / "notes").mkdir()
    (here / "notes/mine.txt").write_text("keep")
    with ramet.Trainer(**options) as trainer:
        trees = trainer.sample(letters.ROWS[:2])
        mistakes = {
            "call forward_backward": trainer.optim_step,
            "needs tasks": trainer.evaluate,
            "never overwritten": lambda: trainer.save("notes"),
            "holds no state": lambda: trainer.load_state("notes"),
            "needs the option kl": lambda: trainer.logprobs(trees, reference=True),
            "1 advantages for 2 trees": lambda: trainer.forward_backward(trees, advantages=[{}]),
            "a critic must be there": lambda: trainer.forward_backward(trees, advantages="gae"),
            "must be 1 or more": lambda: trainer.sample(letters.ROWS, group_size=0),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(ramet.InputError, match=message):
                mistake()
    with pytest.raises(ramet.InputError, match="closed"):
        trainer.sample(letters.ROWS)


def test_it_works_inside_a_notebooks_event_loop_and_frees_its_model(options):
    async def cell():
        with ramet.Trainer(**options) as trainer:
            trainer.update(trainer.sample(letters.ROWS[:2]))
            return trainer, weakref.ref(trainer._context.learner.model.module.lm_head.weight)

    trainer, weight = asyncio.run(cell())
    gc.collect()
    assert trainer.step == 1 and weight() is None


def test_distillation_has_the_gradient_of_the_reverse_kl(here, options, model_folder):
    """With one token a reply, the exact gradient is a sum over the vocabulary."""
    teacher = tiny.save(here / "teacher", seed=1, initializer_range=0.15)
    options |= {"algorithm": "distill", "teacher": teacher, "reward": None, "max_new_tokens": 1}
    with ramet.Trainer(**options) as trainer:
        (tree,) = trainer.sample(letters.ROWS[:1], group_size=1)
        ids = torch.tensor([tree.turns[0].context_ids])
        student, module = (AutoModelForCausalLM.from_pretrained(f) for f in (model_folder, teacher))
        ours, theirs = (m(ids).logits[0, -1].log_softmax(-1) for m in (student, module))
        (divergence := (ours.exp() * (ours - theirs)).sum()).backward()
        # As many of each token as its probability asks for, to the nearest.
        tokens = np.searchsorted(ours.exp().cumsum(0).detach(), (np.arange(4000) + 0.5) / 4000)
        turns = [
            replace(tree.turns[0], sampled_ids=[t], logprobs=[ours[t].item()])
            for t in tokens.tolist()
        ]
        for turn in turns:
            turn.message = {"role": "assistant", "content": ""}
        metrics = trainer.forward_backward([ramet.Tree(tree.task, turns)])
        expected = torch.cat([weight.grad.flatten() for weight in student.parameters()])
        assert metrics["teacher_kl"] == pytest.approx(divergence.item(), rel=0.03)
        assert (gradient(trainer) - expected).norm() < 0.1 * expected.norm()


def test_a_teacher_adds_to_the_rewards_advantage(here, options):
    teacher = tiny.save(here / "teacher", seed=1)
    with ramet.Trainer(**options, teacher=teacher, teacher_weight=0.5) as trainer:
        (tree,) = trees = trainer.sample(letters.ROWS[:1])
        trainer.forward_backward(trees, advantages=[{0: 3.0}])
        gain = trainer.logprobs(trees, model=teacher)[0][0] - tree.turns[0].logprobs
    assert tree.turns[0].advantages == pytest.approx(3 + 0.5 * gain, abs=1e-3)


def test_distilling_needs_no_reward_and_another_vocabulary_is_refused_at_once(
    command, flags, here, model_folder, monkeypatch
):
    line = f"train --model {model_folder} --data data.jsonl --algorithm distill --max-new-tokens 3"
    teacher = tiny.save(here / "teacher", seed=1)
    assert command(f"{line} --teacher {teacher} --steps 2 --json").json()["steps"] == 2
    assert "needs a --teacher" in command(line).refusal()
    tiny.tokenizer(added=["more"]).save_pretrained(teacher)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)
    assert "does not have the vocabulary" in command(f"{line} --teacher {teacher}").refusal()
