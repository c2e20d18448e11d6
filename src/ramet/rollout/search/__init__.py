"""Ways to grow a task's tree other than independent episodes, and to pick from one."""
