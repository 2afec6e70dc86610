"""Choose the blocks of q for a model, and explain the choice."""
