"""Find the bundle or checkpoint that a name stands for, through recipes, the cache and the Hub."""
