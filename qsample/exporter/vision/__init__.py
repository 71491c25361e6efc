"""The parts of an export that only a model with a vision tower has."""
