"""All that we change in others' objects, or learn from the stack. Each says why no hook will do."""
