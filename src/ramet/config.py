"""Every option, once. This schema gives the flags, their help, the TOML keys and the validation."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Sql(Section):
    """The SQL environment and reward."""

    reward_error: float = -1.0
    """Reward for no query, or one that fails."""
    reward_wrong: float = 0.0
    """Reward for the wrong rows."""
    reward_right: float = 1.0
    """Reward for the right rows."""
    partial_credit: NonNegative = 0.0
    """Most that is added for words shared with the gold query. Never counts as success."""
    timeout: Positive = 5.0
    """CPU seconds a query may take."""
    max_rows: Count = 100_000
    """Most rows in a result."""
    max_bytes: Count = 2**24
    """Most bytes in a result."""
    rows_shown: Count = 5
    """Rows of a result that the model sees."""
    style: Literal["create", "compact"] = "create"
    """The schema as CREATE TABLE statements, or as table(column, ...)."""
    tables: Names = ()
    """Show only these tables."""
    notes: dict[str, str] = {}
    """Notes shown with the schema, by table, table.column, or * for the whole database."""
    sample_values: Annotated[int, Field(ge=0)] = 0
    """Example values shown for each column."""
    descriptions: bool = True
    """Show BIRD's column descriptions where the database has them."""
    prompt: str | None = None
    """Your own opening message, with {schema}, {question} and {turns}."""


class Penalty(Section):
    """Taken off the reward. A penalty never changes what counts as success."""

    length: NonNegative = 0.0
    """For an episode that uses all of its tokens; a shorter one loses less, in proportion."""
    free_tokens: Annotated[int, Field(ge=0)] = 0
    """Tokens an episode that cost nothing."""
    format: NonNegative = 0.0
    """For a reply that is not one <think> block and then one <answer> block."""
    pattern: str | None = None
    """A regular expression that the whole reply must match, in place of those blocks."""


class Variant(Section):
    """One environment of a mix. What it leaves out is taken from the run's own settings."""

    env: str | None = None
    options: dict[str, Any] = {}
    data: str | None = None
    eval_data: str | None = None
    reward: str | None = None
    reward_options: dict[str, Any] | None = None
    tools: Names | None = None
    max_turns: Count | None = None
    legal_only: bool | None = None


class Evaluation(Section):
    """How the model is measured, before, during and after training."""

    every: Count | None = None
    """Also evaluate every this many steps, and keep the best model."""
    validation: NonNegative = 0
    """Training tasks set aside for those evaluations (a share or a count), so that the best model
    is not picked on the held-out tasks."""
    patience: Count | None = None
    """Stop after this many of those evaluations with no new best."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_k: Count | None = None
    """By default, that of training."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """By default, that of training."""
    max_new_tokens: Count | None = None
    """By default, that of training."""
    samples: Count = 1
    """Episodes a task. With more than one, pass@k is reported."""
    seed: int | None = None
    """Of the evaluation's samples and environments. By default, the run's."""
    mix: dict[str, Positive] = {}
    """Environments to evaluate in, by weight, in place of those of training."""
    by: Names = ()
    """Also report success for each value of these columns."""


class Config(Section):
    model: str | None = None
    """A Hugging Face name, or a folder."""
    data: str | None = None
    """A file of tasks, a Hugging Face data set (owner/name:config@split), reasoning-gym:NAME,
    shop or word-problems. A game or your own environment needs none."""
    env: str | None = None
    """bandit, countdown, frozen-lake, sokoban, sudoku, math-retry, gsm8k, math, sql, gym:ID,
    module:name or file.py:name. Without one, a task is a single turn."""
    reward: str | None = None
    """gsm8k, math, ifeval, sql, reasoning-gym, module:name or file.py:name."""
    out: str | None = None
    """The run's folder. By default, runs/NAME-DATE-TIME."""
    seed: int = 0
    """Decides the order of tasks and every sample."""
    seeds: tuple[int, ...] = ()
    """Run once with each of these, and report the mean and deviation."""

    eval_data: str | None = None
    """Tasks to evaluate on, in place of a held-out part of the data."""
    held_out: NonNegative = 0.1
    """Tasks kept out of training for evaluation: a share below 1, or a count."""
    hold_out_by: str | None = None
    """Hold out whole groups of tasks that share this column, such as db_id."""
    limit: Count | None = None
    """Use at most this many training tasks, and this many evaluation tasks."""
    columns: dict[str, str] = {}
    """Your file's names for ramet's columns, as prompt=Frage answer=Antwort."""
    generated_tasks: Count = 2000
    """How many levels or problems are made, where they are not read from a file."""
    task_seed: Annotated[int, Field(ge=0)] = 0
    """Decides which those are."""
    data_options: dict[str, Any] = {}
    """Settings of a reasoning-gym data set."""
    mix: dict[str, Positive] = {}
    """Environments to train in, by weight, as sokoban=2 frozen-lake=1."""
    envs: dict[str, Variant] = {}
    """Named settings for the environments of a mix. In a TOML file, [envs.NAME]."""
    tools: Names = ()
    """calculator, search, file.py:function, or 'mcp:COMMAND' or mcp:URL for a server's tools."""
    corpus: str | None = None
    """What the search tool searches: rows with a text column, or a folder of text files."""
    env_options: dict[str, Any] = {}
    """Keyword arguments for the environment."""
    reward_options: dict[str, Any] = {}
    """Keyword arguments for the reward."""
    add_rewards: dict[str, float] = {}
    """More rewards, each with its weight, as style.py:polite=0.2. They never count as success."""
    db: str | None = None
    """One SQLite database for all tasks."""
    db_root: str | None = None
    """A folder of databases in Spider's layout, DB_ID/DB_ID.sqlite."""
    match: Literal["strict", "spider", "bird"] = "strict"
    """The rule by which SQL results are compared."""

    system: str | None = None
    """A system message, for tasks that have none of their own."""
    prefill: str = ""
    """Text that every reply starts with."""
    first_prefill: str | None = None
    """Text that the first reply starts with, in place of that."""
    legal_only: bool = False
    """Sample only among the replies that the environment lists as legal."""
    history: Literal["all", "none"] | Annotated[int, Field(ge=0)] = "all"
    """The earlier turns that the model sees: all, none, or this many."""
    stop: Names = ()
    """Strings that end a reply. The reply keeps them."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own template."""
    template_options: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking=false."""
    date: datetime.date | None = None
    """The date that the chat template sees. By default, the day the run starts."""
    max_turns: Count | None = None
    """Replies an episode. Each built-in environment has its default, and your own has 20."""
    max_new_tokens: Count = 256
    """Tokens a reply."""
    ignore_eos: bool = False
    """Sample past end tokens, so that every reply has the same length. For benchmarks."""
    max_context: Count | None = None
    """Tokens an episode. By default, the model's limit."""
    max_observation_chars: Count = 4000
    """A longer observation is cut, with a marker."""
    step_timeout: Positive | None = None
    """Seconds that one call of the environment or reward may take before its episode fails. By
    default 120 in your own environment, and else no limit."""
    failure_reward: float | None = None
    """What an episode earns, instead of failing, when the environment or reward breaks on it."""
    temperature: NonNegative = 1.0
    """Of training samples."""
    top_k: Count | None = None
    """Draw only from this many likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw only from the likeliest tokens that make up this much probability."""

    steps: Count | None = None
    """Training ends at the first of steps, epochs and minutes. With none, after one epoch."""
    epochs: Count | None = None
    """Passes over the training tasks."""
    minutes: Positive | None = None
    """Minutes of training, not counting loading and evaluation."""
    tasks_per_step: Count = 8
    """Tasks in one step."""
    group_size: Count = 8
    """Episodes of each task, which are compared with each other."""
    algorithm: Literal["grpo"] = "grpo"
    """The training algorithm."""
    search: Literal["independent"] = "independent"
    """How a task's tree is grown."""
    advantage: Literal["standardized", "centered", "leave-one-out"] = "standardized"
    """A reward less its group's mean, over the deviation or not; or less the others' mean."""
    rewards_at: Literal["end", "turn"] = "end"
    """All turns get the episode's total; or each gets what came after it, against the turns that
    saw the same observation."""
    discount: Annotated[float, Field(ge=0, le=1)] = 0.95
    """How much a reward one turn later counts, with rewards at each turn."""
    mask_truncated: bool = False
    """Give no loss to episodes that hit a token, turn or context limit."""
    lr: NonNegative = 1e-5
    """AdamW's learning rate."""
    lr_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Over this last share of training, the learning rate falls linearly to zero."""
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    """AdamW's decay rates."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """Longer gradients are scaled down to this."""
    entropy_bonus: NonNegative = 0.0
    """Weight of each token's entropy in the objective, which keeps the policy exploring."""
    clip: Positive = 0.2
    """How far the importance ratio may be from 1."""

    engine: Literal["local"] = "local"
    """What samples."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 where the hardware has it."""
    micro_batch_tokens: Count | None = None
    """Trie tokens in one pass. It sets the memory used, and does not change the gradient. By
    default 768, or 4096 with CUDA."""
    kv_cache_mb: Count = 2048
    """Most memory for the sampler's keys and values."""
    deterministic: bool = False
    """Repeat a run bit for bit on the same machine. Batches then wait for slow environments."""

    sql: Sql = Sql()
    penalty: Penalty = Penalty()
    evaluation: Evaluation = Evaluation()
