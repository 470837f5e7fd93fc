"""What a user asks for. Each task builds run specs for the engine, and turns its shards into a result."""
