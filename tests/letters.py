"""A small task for whole runs on a tiny random model."""

from files import write_rows

ROWS = [{"prompt": f"hello {i}", "answer": i} for i in range(20)]
MINE = """
def letters(task, episode):
    print("noise on stdout")
    return sum(map(str.isalpha, episode.reply)) / max(len(episode.reply), 1)
def nothing(task, episode): return 0
def raises(task, episode): return task.data["missing"]
def sometimes(task, episode): return 1 / (task.data["answer"] % 10)
"""


def set_up(folder, model):
    """Write the task's files, and return the flags that train on them from that folder."""
    (folder / "mine.py").write_text(MINE)
    write_rows(folder / "data.jsonl", ROWS)
    return (
        f"--model {model} --data data.jsonl --reward mine.py:letters --max-new-tokens 4 "
        "--tasks-per-step 4 --group-size 4 --held-out 4 --dtype float32"
    )
