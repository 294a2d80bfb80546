"""An OpenAI-compatible HTTP server for one bundle."""
