"""What is asked: the tasks, their prompts at each length, and how answers are scored."""
