"""The entry points. Each reads a model, plans q and drives the engine."""
