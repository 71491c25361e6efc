"""Passes that lower the markers of the other layers: norms, rotary embedding, gates, experts and recurrences."""
