"""From a name to a bundle or a checkpoint: recipes, the cache and the Hub."""
