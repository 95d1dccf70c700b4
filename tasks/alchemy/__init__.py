"""Alchemy: stones, potions and their hidden chemistry."""
