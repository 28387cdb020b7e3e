"""An OpenAI-compatible HTTP server. Its modules need the extra [serve], so none is imported here."""
