import itertools
import random
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ramet import BrokenTask, Task, read_tasks
from ramet.envs import Bandit, Countdown, FrozenLake, Gym, MathRetry, Sokoban, Sudoku
from ramet.envs.games.baselines import baselines

LAKE = ["SFFF", "FHFH", "FFFH", "HFFG"]
GAMES = {
    "lake": lambda **options: FrozenLake(slippery=True, **options),
    "sokoban": Sokoban,
    "bandit": Bandit,
    "countdown": Countdown,
    "sudoku": Sudoku,
    "gym": lambda **options: Gym("FrozenLake-v1", **options),
}
every_game = pytest.mark.parametrize("name", GAMES)


def started(game, seed=0, **level):
    game.reset(Task("t", (), level), seed)
    return game


def say(game, text):
    return game.step({"role": "assistant", "content": text})


def can_be_solved(lines):
    """Breadth first on the drawing, with none of the game's own code."""

    def where(symbols):
        return {
            c + r * 1j for r, line in enumerate(lines) for c, s in enumerate(line) if s in symbols
        }

    walls, targets, (player,) = where("#"), where(".*+"), where("@+")
    queue = deque(seen := {(player, frozenset(where("$*")))})
    while queue:
        player, boxes = queue.popleft()
        if boxes == targets:
            return True
        for way in (1, -1, 1j, -1j):
            pushed = frozenset(box + way if box == player + way else box for box in boxes)
            state = player + way, pushed
            if (
                len(pushed) == len(boxes)
                and not walls & {player + way, *pushed}
                and state not in seen
            ):
                seen.add(state)
                queue.append(state)
    return False


@pytest.mark.parametrize(
    ("size", "boxes", "count"), [(6, 1, 1000), (5, 1, 50), (7, 2, 60), (7, 3, 15), (12, 1, 10)]
)
def test_every_generated_sokoban_level_is_solved_by_an_independent_search(size, boxes, count):
    game = Sokoban(size=size, boxes=boxes)
    levels = [game.generate(random.Random(seed))["level"] for seed in range(count)]
    assert len(set(map(tuple, levels))) > 0.9 * count
    for lines in levels:
        assert [len(line) for line in lines] == [size] * size
        assert "".join(lines).count("$") == boxes and can_be_solved(lines)
    assert not can_be_solved(["#####", "#$@.#", "#####"])


def test_sokobans_moves_and_rewards():
    game = started(Sokoban(), level=["########", "#@$. $.#", "#      #", "########"])
    rewards = [say(game, move).reward.value for move in ["up", "right", "right", "right"]]
    # Into a wall; a box onto its target; off it again; and two boxes, which do not move.
    assert rewards == pytest.approx([-0.1, 0.9, -1.1, -0.1])
    assert game.state().splitlines()[1] == "# _ _ S X X O #"
    step = say(started(Sokoban(), level="#####\n#@$.#\n#####"), "right")
    assert (step.reward.value, step.reward.success, step.done) == (pytest.approx(10.9), True, True)


def test_boxoban_files(public):
    tasks = read_tasks(public / "sokoban" / "boxoban_hard_000.txt", need_prompt=False)
    assert len(tasks) == 1000 and tasks[1].origin.endswith("line 14")
    for task in tasks:
        state = started(Sokoban(), **task.data).state()
        assert (state.count("X"), state.count("P")) == (4, 1)


@pytest.mark.parametrize("slippery", [False, True])
def test_frozen_lakes_moves_match_gymnasiums(slippery):
    import gymnasium

    table = gymnasium.make("FrozenLake-v1", desc=LAKE, is_slippery=slippery).unwrapped.P
    game, draws = started(FrozenLake(slippery=slippery), map=LAKE), 600
    for state, number in itertools.product(range(16), range(4)):
        if LAKE[state // 4][state % 4] in "HG":
            continue
        ours, theirs = Counter(), Counter()
        for _ in range(draws):
            game.player = divmod(state, 4)
            step = say(game, ["left", "down", "right", "up"][number])
            ours[4 * game.player[0] + game.player[1], step.reward.value, step.done] += 1 / draws
        for chance, *outcome in table[state][number]:
            theirs[tuple(outcome)] += chance
        assert dict(ours) == pytest.approx(dict(theirs), abs=0.08)


@pytest.mark.parametrize(
    ("view", "state"),
    [
        ("grid", "P _\nO G"),
        ("coordinates", "You: (0, 0). Goal: (1, 1). Holes: (1, 0). Last place: (1, 1)."),
        ("words", "Safe moves: right. The goal is down and right."),
    ],
)
def test_views(view, state):
    assert started(FrozenLake(view=view), map=["SF", "HG"]).state() == state
    for kind in (Sokoban, Sudoku):
        game = started(kind(view=view))
        before = game.state()
        assert game.act(game.scripted()).effective and game.state() != before


@pytest.mark.parametrize(
    ("options", "reply", "place", "reward", "counts"),
    [
        ({}, "Move: DOWN.", (1, 0), 0, [1, 1, 1]),
        ({}, "up", (0, 0), 0, [1, 1, 0]),
        ({}, "down || down", (1, 0), 0, [1, 1, 1]),
        ({}, "downward", (0, 0), -0.1, [1, 0, 0]),
        ({}, "<think>down", (0, 0), -0.1, [1, 0, 0]),
        ({"actions_per_turn": 3}, "Right||jump || right", (0, 2), -0.1, [3, 2, 2]),
        ({"actions_per_turn": 3}, "down || right || down", (1, 1), 0, [2, 2, 2]),
        (
            {"actions_per_turn": 3, "max_actions": 2},
            "right || right || right",
            (0, 2),
            0,
            [2, 2, 2],
        ),
        ({"replies": "answer", "malformed_reward": -1}, "down", (0, 0), -1, [1, 0, 0]),
        ({"replies": "think"}, "<answer>down</answer>", (0, 0), -0.1, [1, 0, 0]),
        ({"replies": "think"}, "<think>right?</think><answer>down</answer>", (1, 0), 0, [1, 1, 1]),
    ],
)
def test_reading_a_turn(options, reply, place, reward, counts):
    step = say(game := started(FrozenLake(**options), map=LAKE), reply)
    assert (game.player, step.reward.value, list(step.counts.values())) == (place, reward, counts)
    assert step.truncated == ("max_actions" in options)


PIECES = [
    *"0123 ()+-*/.=e\n\0\ud800\u0663",
    "||",
    "up",
    "Left",
    "Trader",
    "<answer>",
    "</think>",
    "9" * 5000,
]
REPLY = st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text()


@every_game
@given(st.lists(REPLY, max_size=4), st.integers(0, 20))
def test_no_reply_crashes_a_game(name, replies, seed):
    game = started(GAMES[name](actions_per_turn=3), seed)
    for reply in replies:
        step = say(game, reply)
        assert -1.5 < step.reward.value < 11 and step.observation
        if step.done:
            break


def finish(game):
    steps = []
    while len(steps) < 30 and not (steps and steps[-1].done):
        steps.append(say(game, game.scripted() or "2"))
    return steps


@every_game
@pytest.mark.parametrize("seed", range(5))
def test_a_seed_decides_the_game_and_a_fork_and_its_original_never_affect_each_other(name, seed):
    untouched = finish(started(GAMES[name](), seed))
    original = started(GAMES[name](), seed)
    early, late = original.fork(), original.fork()
    assert finish(early) == untouched
    assert finish(original) == untouched
    assert finish(late) == untouched


@pytest.mark.parametrize(
    "kind", [FrozenLake, Sokoban, Bandit, Countdown, Sudoku, lambda: Sudoku(size=9)]
)
def test_the_scripted_player_wins_every_level_and_beats_the_other_baselines(kind):
    found = baselines(kind, [(Task(str(seed)), seed) for seed in range(8)], max_turns=40)
    assert found["scripted"] == 1 > found.get("random", 0)


def test_baselines_on_a_map_where_they_can_be_worked_out():
    found = baselines(FrozenLake, [(Task("t", (), {"map": ["HSG"]}), 0)] * 100, max_turns=1)
    assert found == {"random": pytest.approx(0.25, abs=0.05), "fixed_action": 1, "scripted": 1}


def test_the_risky_arm_pays_seldom_but_more():
    paid = {
        arm: [say(started(Bandit(), seed), arm).reward for seed in range(2000)]
        for arm in ("teacher", "trader")
    }
    assert {(score.value, score.success) for score in paid["teacher"]} == {(0.15, False)}
    assert {(score.value, score.success) for score in paid["trader"]} == {(0, True), (1, True)}
    assert sum(score.value for score in paid["trader"]) == pytest.approx(500, abs=60)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("(2 + 4) / 2 = 3", 1),
        ("2 + 2 + 4", 0.1),
        ("3", -0.1),
        ("2 + 4 / 4", -0.1),
        ("4 / (2 - 2)", -0.1),
        ("2 ** 2 - 4", -0.1),
    ],
)
def test_countdown(reply, reward):
    assert say(started(Countdown(), nums="[2, 2, 4]", target="3"), reply).reward.value == reward


@pytest.mark.parametrize("seed", range(5))
def test_a_generated_sudoku_has_exactly_one_solution(seed):
    puzzle = Sudoku(blanks=0.7).generate(random.Random(seed))["puzzle"]
    rows = [
        [
            row
            for row in itertools.permutations("1234")
            if all(p in (".", d) for p, d in zip(puzzle[i : i + 4], row, strict=True))
        ]
        for i in range(0, 16, 4)
    ]
    solutions = [
        grid
        for grid in itertools.product(*rows)
        if all(len(set(column)) == 4 for column in zip(*grid, strict=True))
        and all(len({*grid[r][:2], *grid[r + 1][:2]}) == 4 for r in (0, 2))
    ]
    assert len(solutions) == 1
    assert sum(
        step.reward.value for step in finish(started(Sudoku(), puzzle=puzzle))
    ) == pytest.approx(1)


@pytest.mark.parametrize(
    ("kind", "level"),
    [
        (FrozenLake, {"map": "SFF"}),
        (Sokoban, {"level": "#@$#"}),
        (Sokoban, {"level": 5}),
        (Sudoku, {"puzzle": "." * 16}),
        (Countdown, {"nums": "a", "target": 1}),
    ],
)
def test_a_malformed_level_is_a_broken_task(kind, level):
    with pytest.raises(BrokenTask):
        started(kind(), **level)


def test_each_retry_halves_the_reward_in_a_fork_alone():
    env = started(MathRetry(), answer=5)
    assert not say(env, "4").done
    fork = env.fork()
    say(fork, "")
    assert (say(fork, "5").reward.value, say(env, "#### 5").reward.value) == (0.25, 0.5)


def test_a_gymnasium_episode_is_the_packages_own():
    import gymnasium

    game, real = (
        started(Gym("CartPole-v1", actions=["left", "right"])),
        gymnasium.make("CartPole-v1"),
    )
    real.reset(seed=random.Random(0).getrandbits(32))
    done = False
    while not done:
        observation, reward, done, _, _ = real.step(1)
        step = say(game, "Right")
        assert (step.reward.value, step.done, step.reward.success) == (reward, done, False)
        assert step.observation == str([float(f"{x:.3g}") for x in observation])
    lake = started(Gym("FrozenLake-v1", kwargs={"is_slippery": False}, actions_per_turn=6))
    assert lake.state().startswith("[S]FFF")
    assert say(lake, "1||1||2||1||2||2").reward.success


def test_a_move_goes_where_it_was_meant_at_the_success_rate():
    ends = Counter()
    for seed in range(2000):
        lake = FrozenLake(success_rate=0.8)
        lake.reset(Task("t", (), {"map": ["FFF", "FSF", "FFG"]}), seed)
        lake.act("up")
        ends[lake.player] += 1 / 2000
    assert ends == pytest.approx({(0, 1): 0.8, (1, 0): 0.1, (1, 2): 0.1}, abs=0.025)
