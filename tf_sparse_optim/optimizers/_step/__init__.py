"""One step: its plan, and a stage for each option."""
