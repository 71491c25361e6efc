"""The settings that every contender is given."""

from typing import NamedTuple


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


SETTINGS = {"chat": Settings(0.8, 50, 0.95, 1.1), "nucleus": Settings(top_p=0.95), "plain": Settings()}
MAX_CONTEXT = 2048
