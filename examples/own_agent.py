"""Train an agent that knows nothing of ramet: it has only the `openai` SDK and a base URL.

    python examples/own_agent.py

From the command line, it is `--agent examples/own_agent.py:run`.
"""

import json
import operator
import re

from openai import OpenAI

SYSTEM = (
    "Examples:\n"
    'What is 12 times 30? <tool_call>{"name": "calculator", "arguments": {"expression": "12 * 30"}}'
    "\nTim has 50 eggs and eats 8. "
    '<tool_call>{"name": "calculator", "arguments": {"expression": "50 - 8"}}'
)
CALCULATOR = {
    "name": "calculator",
    "description": "Add, subtract or multiply two numbers.",
    "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
}
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: object) -> str:
    if found := re.fullmatch(r" *(\d{1,9}) *([-+*]) *(\d{1,9}) *", str(expression)):
        return str(OPERATORS[found[2]](int(found[1]), int(found[3])))
    return "Error: write two whole numbers with +, - or * between them."


def run(task, base_url: str) -> float:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task.prompt}]
    tools = [{"type": "function", "function": CALCULATOR}]
    with OpenAI(base_url=base_url, api_key="unused") as client:
        for _ in range(3):
            answer = client.chat.completions.create(model="any", messages=messages, tools=tools)
            messages.append(message := answer.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = calculate(json.loads(call.function.arguments).get("expression"))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    numbers = re.findall(r"-?\d+", (message.content or "").replace(",", ""))
    return float(numbers[-1:] == [str(task.data["answer"])])


def main(**options: object) -> dict:
    import ramet

    # The recipe brings word problems and a small model's settings. The agent pays its own reward.
    return ramet.train("calculator", agent=run, reward=None, max_turns=3, **options)


if __name__ == "__main__":
    main()
