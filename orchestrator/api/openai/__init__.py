"""OpenAI's dialect: its requests and its replies."""
