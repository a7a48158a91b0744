"""What one request may ask for. docs/serving.md states each limit."""

BODY_BYTES = 4 << 20
BODY_SECONDS = 60
CHOICES = 128
"""Prompts × n."""
MESSAGES = 2048
TOOLS = 128
STOPS, STOP_CHARACTERS = 64, 1024
PROMPT_TOKENS = 1 << 20
"""Summed over the choices. An echoed token counts once more for each of its alternatives."""
