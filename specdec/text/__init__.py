"""Between text and tokens: files of prompts, chat templates, streaming and stop strings."""
