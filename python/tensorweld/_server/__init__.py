"""`tensorweld serve`: OpenAI's API over an exported model's generator."""
