"""How programs are compiled, batched and spread over devices; nothing of models."""
